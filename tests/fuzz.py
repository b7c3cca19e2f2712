"""Check fresh programs, and shrink each that fails."""

import argparse
import faulthandler
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fuzzing.campaign import campaign
from tqdm import tqdm

BATCH, FAILED = 50, "FAILED"


def _start(folder, has_cuda):
    global _latest, _driver
    os.environ["NBTRACE_CACHE_DIR"] = ""
    faulthandler.enable()
    _latest = Path(folder, f"{os.getpid()}.txt")
    if has_cuda:
        from emulator.driver import Driver

        _driver = Driver()


def _batch(seed, cuda):
    try:
        outcomes = campaign(seed, BATCH, cuda, lambda program: _latest.write_text(repr(program)))
        if cuda and _driver.faults:
            raise _driver.faults.pop()
    except Exception:
        print(f"\nWith --seed {seed}:\n{traceback.format_exc(-4)}", flush=True)
        return {seed: FAILED}
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=5000)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--cuda", type=float, default=0.02, help="the share that runs on CUDA too")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    args = parser.parse_args()
    folder, seed, outcomes = tempfile.mkdtemp(prefix="fuzzing"), args.seed, {}
    print(f"Seed {seed}. After a crash, the programs that were running are in {folder}.")
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(args.processes, context, _start, (folder, args.cuda > 0))
    with pool, tqdm(total=args.count, unit="program") as progress:
        while (missing := args.count - len(outcomes)) > 0:
            seeds = range(seed, seed := seed + -(-missing // BATCH))
            for found in pool.map(_batch, seeds, [args.cuda] * len(seeds)):
                outcomes |= found
                progress.update(len(outcomes) - progress.n)
    for outcome, count in Counter(outcomes.values()).most_common():
        print(f"{count:6} {outcome}")
    sys.exit(FAILED in outcomes.values())


if __name__ == "__main__":
    main()
