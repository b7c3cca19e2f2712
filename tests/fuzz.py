"""Check fresh programs, and shrink each that fails."""

import argparse
import contextlib
import os
import random
import sys
from collections import Counter

from fuzzing.workers import FAILED, reports
from tqdm import tqdm


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("count", type=int, nargs="?", default=5000)
    add("--seed", type=int, default=random.randrange(2**32))
    add("--cuda", type=float, default=0.02, help="the share that runs on CUDA too")
    add("--processes", type=int, default=os.cpu_count())
    add("--timeout", type=float, default=60, help="the seconds after which a program fails")
    add("--no-shrink", dest="shrinks", action="store_false", help="print failures as drawn")
    add("--degenerate", dest="only_degenerate", action="store_true", help="draw no other kind")
    add(
        "--list", metavar="OUTCOME", help='print the programs whose outcome starts so: "not finite"'
    )
    return parser


def main():
    options = vars(_parser().parse_args())
    count, listed, outcomes = options.pop("count"), options.pop("list"), {}
    print(f"Seed {options['seed']}.")
    progress = tqdm(total=count, unit="program")
    with progress, contextlib.closing(reports(**options)) as found:
        for program, outcome, details in found:
            if details or (listed and outcome.startswith(listed) and program not in outcomes):
                progress.write(f"\n{outcome}: {program}\n{details}")
                sys.stdout.flush()
            outcomes[program] = outcome
            progress.update(len(outcomes) - progress.n)
            if len(outcomes) >= count:
                break
    for outcome, times in Counter(outcomes.values()).most_common():
        print(f"{times:6} {outcome}")
    sys.exit(FAILED in outcomes.values())


if __name__ == "__main__":
    main()
