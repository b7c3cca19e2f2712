"""Keep machine code on disk, so that a later process need not compile it.

An entry is a checksum and then the code. It appears by an atomic rename, so processes may race.
Since entries are run, the folder is used only if nobody but the user can write to it. Whatever goes
wrong here costs time and nothing else.
"""

import contextlib
import hashlib
import importlib
import logging
import os
import re
import stat
import tempfile
from pathlib import Path

# Beyond this the entries that were used longest ago are removed. One takes 5 to 200 KB.
MOST_BYTES = 256 * 1024 * 1024

# The folder is measured by a process's first write, and again once it has written this much.
_BYTES_BETWEEN_TRIMS = MOST_BYTES // 64

_SUFFIX = ".nbtrace"
_OURS = re.compile(rf"[0-9a-f]{{64}}\w*{re.escape(_SUFFIX)}")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_logger = logging.getLogger("nbtrace")
_written_since_trim: dict[Path, int] = {}


def read(key: str) -> bytes | None:
    """The code that was written under a key, which is a SHA-256 in hexadecimal, if it is whole."""
    try:
        if (folder := _folder()) is None:
            return None
        path = folder / f"{key}{_SUFFIX}"
        with path.open("rb") as file:
            entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def write(key: str, code: bytes) -> None:
    try:
        if (folder := _folder(create=True)) is None:
            return
        # What a killed writer leaves has a name like an entry's, and so is trimmed in time.
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, f"{key}_", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(temporary, folder / f"{key}{_SUFFIX}")
        except BaseException:
            os.unlink(temporary)
            raise
        written = _written_since_trim.get(folder, _BYTES_BETWEEN_TRIMS) + len(code)
        if written > _BYTES_BETWEEN_TRIMS:
            _trim(folder)
            written = 0
        _written_since_trim[folder] = written
    except OSError as error:
        _logger.info("a compiled program is not kept on disk: %s", error)


def _checksum(key: str, code: bytes) -> bytes:
    """It covers the key, so that a sound entry under another's name is refused too."""
    return hashlib.sha256(key.encode() + code).digest()


def _folder(create: bool = False) -> Path | None:
    setting = os.environ.get("NBTRACE_CACHE_DIR")
    if setting == "":
        return None
    if setting is None:  # so a checkout that is told its folder runs on NumPy and numba alone
        setting = importlib.import_module("platformdirs").user_cache_dir("nbtrace", False)
    folder = Path(os.path.expanduser(setting))
    if create:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True  # on Windows these fields say nothing, and the user's folders are private
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trim(folder: Path) -> None:
    """Other files in the folder are not ours to count or to remove."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    room = MOST_BYTES
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)
