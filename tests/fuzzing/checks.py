"""Which checks a program meets, and what became of it."""

import contextlib
import functools
import random
import re

import nbtrace as nt
from fuzzing import envelope, growth
from fuzzing.derivatives import derivatives
from fuzzing.envelope import Unstable
from fuzzing.generator import quietly
from fuzzing.thresholds import lowered
from fuzzing.ways import compiled, each_pass, other_sizes

GROWTH_ONE_IN = 40
LOWERED_ONE_IN = 2


def _values(program, rng, cuda):
    """The passes and full optimisation, and a choice of the other ways, agree with plain NumPy."""
    truth = envelope.of_program(program)
    run = functools.partial(compiled, program, truth)
    others = [
        functools.partial(run, opt_level=0),
        functools.partial(run, opt_level=1),
        functools.partial(other_sizes, program, truth),
    ]
    each_pass(program, truth)
    run()
    rng.choice(others)()
    if rng.random() < cuda:
        run(backend="cuda")


@quietly()
def check(program, cuda=0.0):
    """What became of the program, unless it fails, which raises.

    `cuda` is the share that also runs on the current CUDA device.
    """
    rng = random.Random(program.seed)
    if program.seed % GROWTH_ONE_IN == 1:
        growth.check_growth(growth.source(program.seed))
    try:
        with lowered() if program.seed % LOWERED_ONE_IN == 0 else contextlib.nullcontext():
            if program.kind != "degenerate":
                _values(program, rng, cuda)
            if program.kind != "any":
                return derivatives(program, cuda, dynamic=rng.random() < 0.2)
    except Unstable:
        return "unstable"
    except nt.TraceError as refusal:
        assert re.match(r"(<fuzzed \w+>|\S*tests\S+):\d+: .*\n\w", str(refusal)), refusal
        return f"refused: {str(refusal).partition(': ')[2].splitlines()[0][:70]}"
    return "agreed"
