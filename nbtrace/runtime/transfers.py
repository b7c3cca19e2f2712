"""Move values between the host and the GPU."""

from nbtrace.core.primitive import CPU, Array, Primitive, device_of, is_staging, on_host
from nbtrace.core.rules import Batching, Linear
from nbtrace.runtime.device_arrays import to_device

# A program runs on one device, so this is bound only eagerly and is no part of the IR.
_move: Primitive = Primitive(
    "move",
    infer=lambda x, *, source, destination: x,
    evaluate=lambda x, *, source, destination: on_host(x) if destination == CPU else to_device(x),
    derivative=Linear(lambda cotangent, _, x, *, source, destination: moved(cotangent, source)),
    batching=Batching(lambda x, *, source, destination: moved(x, destination)),
    samples=lambda rng: (),
    portable=True,
)
del Primitive.by_name[_move.name]


def moved(value: Array, device: str) -> Array:
    """The value on a device. Its gradient comes back to where it was."""
    source = device_of(value)
    if source == device or is_staging():
        return value
    return _move(value, source=source, destination=device)
