"""Give back the memory that is kept between calls."""

from nbtrace.backends.cpu import results
from nbtrace.runtime import threads
from nbtrace.runtime.devices import open_gpu


def release_memory() -> None:
    """Free idle arenas, result buffers and pooled GPU memory. Later calls allocate them again."""
    threads.trim(only_large=False)
    results.keep_at_most(0)
    if device := open_gpu():
        with device:
            device.release_idle()
