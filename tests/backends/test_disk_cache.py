import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from nbtrace.backends import disk_cache

KEYS = [hashlib.sha256(bytes([number])).hexdigest() for number in range(9)]

PROGRAM = """
    import numpy as np, nbtrace as nt
    {preamble}
    f = nt.trace(lambda x, at: np.sum(x[at] * {factor}))
    print(f(np.arange(9.0), np.array([2, 5])), f.stats.compiles, f.stats.cache_hits)
"""

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTRACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(factor=2, preamble="", **env):
    return run_python(PROGRAM.format(factor=factor, preamble=preamble), env=os.environ | env)


def test_a_new_process_compiles_only_what_differs_in_more_than_its_lines(folder):
    assert run() == "14.0 1 0"
    assert (
        run(preamble="\n\n    from nbtrace.backends.cpu import jit; del jit._optimise")
        == "14.0 0 1"
    )
    assert run(factor=3) == "21.0 1 0"
    assert run(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "14.0 1 0"
    assert run(preamble="import llvmlite; llvmlite.__version__ += '.1'") == "14.0 1 0"


def test_processes_race_to_fill_it_and_a_damaged_entry_is_rebuilt(folder):
    with ThreadPoolExecutor(4) as executor:
        assert {line.split()[0] for line in executor.map(run, [2] * 4)} == {"14.0"}
    assert run() == "14.0 0 1"
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:500])
    assert [run(), run()] == ["14.0 1 0", "14.0 0 1"]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b"", lambda b: b[:40] + b"?" + b[41:], lambda b: b + b"\0"],
)
def test_a_damaged_entry_is_not_read(folder, damage):
    disk_cache.write(KEYS[0], b"code" * 9)
    assert disk_cache.read(KEYS[0]) == b"code" * 9
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.read(KEYS[0]) is None


def test_an_entry_under_another_name_is_not_read(folder):
    disk_cache.write(KEYS[0], b"code")
    (entry,) = folder.iterdir()
    entry.rename(folder / entry.name.replace(KEYS[0], KEYS[1]))
    assert disk_cache.read(KEYS[1]) is None


@posix
def test_it_is_private_and_what_others_could_have_written_is_not_used(folder):
    disk_cache.write(KEYS[0], b"code")
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert disk_cache.read(KEYS[0]) is None
    entry.chmod(0o600)
    folder.chmod(0o777)
    disk_cache.write(KEYS[1], b"code")
    assert disk_cache.read(KEYS[0]) is None and list(folder.iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert run() == "14.0 1 0"


def test_a_failed_write_leaves_nothing(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    disk_cache.write(KEYS[0], b"code")
    assert not list(folder.iterdir())


@posix
def test_a_writer_that_is_killed_half_way_harms_nobody(folder):
    kill = "import os, signal; os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    with pytest.raises(AssertionError):
        run(preamble=kill)
    (left,) = folder.iterdir()
    left.write_bytes(left.read_bytes()[:100])
    assert [run(), run()] == ["14.0 1 0", "14.0 0 1"]


@posix
def test_a_full_or_a_read_only_folder_costs_only_time(folder):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run(preamble=full) == "14.0 1 0" and not list(folder.iterdir())
    assert run() == "14.0 1 0"
    folder.chmod(0o500)
    # Permissions do not bind root, so it gets the error that others would.
    denied = "import tempfile; tempfile.mkstemp = lambda *_: open('/', 'w')" * (not os.geteuid())
    assert [run(preamble=denied), run(3, denied), run(3, denied)] == ["14.0 0 1"] + ["21.0 1 0"] * 2


def test_it_keeps_the_entries_used_last_within_its_size_and_leaves_other_files(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3500)
    monkeypatch.setattr(disk_cache, "_BYTES_BETWEEN_TRIMS", 0)
    folder.mkdir(0o700)
    (folder / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate(KEYS):
        disk_cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.nbtrace", (age, age))
        assert disk_cache.read(KEYS[0]) == bytes(1000)
    assert [number for number, key in enumerate(KEYS) if disk_cache.read(key)] == [0, 7, 8]
    assert (folder / "notes.txt").exists()


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="needs Linux's cache folder")
def test_the_default_is_the_platforms_folder_and_an_empty_setting_turns_it_off(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NBTRACE_CACHE_DIR", "")
    disk_cache.write(KEYS[0], b"code")
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("NBTRACE_CACHE_DIR")
    disk_cache.write(KEYS[0], b"code")
    assert len(list((tmp_path / "nbtrace").iterdir())) == 1
