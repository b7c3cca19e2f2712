"""Run campaigns in other processes, so that a crash or a hang costs only one program."""

import contextlib
import faulthandler
import gc
import itertools
import multiprocessing.connection
import os
import traceback
from typing import NamedTuple

from fuzzing.campaign import campaign
from fuzzing.checks import check

BATCH, FAILED = 50, "FAILED"

# With which `faulthandler` ends a process whose time is up.
TIMED_OUT = 1


class Report(NamedTuple):
    """A program's text, what became of it and, if that is a failure, why."""

    program: str
    outcome: str
    details: str = ""


def _batch(pipe, seed, timeout, check, faults, shrinks=True, **options):
    """Send each program's text before it runs, and its `Report` afterwards."""
    failures = []

    def watched(program, cuda):
        pipe.send(text := repr(program))
        # Its watchdog is a thread that needs no GIL, so it ends native code too.
        faulthandler.dump_traceback_later(timeout, exit=True)
        try:
            report = Report(text, check(program, cuda))
            if faults:
                raise faults.pop()
        except Exception:
            report = Report(text, FAILED, f"With --seed {seed}:\n{traceback.format_exc(-4)}")
            if shrinks:
                failures.append(report)
                if len(failures) == 1:
                    pipe.send(report)
                raise
        finally:
            faulthandler.cancel_dump_traceback_later()
        if not failures:
            pipe.send(report)
        return report.outcome

    try:
        campaign(seed, BATCH, shrinks=shrinks, check=watched, **options)
    except Exception:
        if not failures:
            raise
        shrunk = failures[-1]
        pipe.send(
            failures[0]._replace(details=f"It shrinks to\n{shrunk.program}\n{shrunk.details}")
        )


def _work(pipe, seeds, timeout, check, options):
    os.environ["NBTRACE_CACHE_DIR"] = ""
    gc.set_threshold(50_000, 20, 100)  # as in conftest.py
    faulthandler.enable()
    try:
        faults = []
        if options.get("cuda"):
            from emulator.driver import Driver

            faults = (_driver := Driver()).faults
        for seed in seeds:
            _batch(pipe, seed, timeout, check, faults, **options)
    except Exception as error:
        pipe.send(RuntimeError(f"the fuzzer itself raised {error!r}\n{traceback.format_exc()}"))


def reports(seed, processes, timeout, check=check, **options):
    """A `Report` for each program, without end. The `options` are those of `campaign`."""
    context, workers, running = multiprocessing.get_context("spawn"), {}, {}
    firsts = itertools.count(seed, 10**6)

    def start():
        pipe, theirs = context.Pipe(duplex=False)
        seeds = range(first := next(firsts), first + 10**6)
        workers[pipe] = context.Process(target=_work, args=(theirs, seeds, timeout, check, options))
        workers[pipe].start()
        theirs.close()

    try:
        while True:
            while len(workers) < processes:
                start()
            for pipe in multiprocessing.connection.wait(workers):
                message = None
                with contextlib.suppress(EOFError):
                    message = pipe.recv()
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, str):
                    running[pipe] = message
                elif message:
                    yield message
                else:
                    (worker := workers.pop(pipe)).join()
                    is_late, code = worker.exitcode == TIMED_OUT, worker.exitcode
                    why = f"It took over {timeout} s." if is_late else f"It crashed, with {code}."
                    yield Report(running.pop(pipe), FAILED, why)
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()
