"""Users' paths, and writing a file so that a reader sees the old one or the new one, whole."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PARTIAL_FILES = f".{'[0-9a-f]' * 16}.partial"


def user_path(path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> Path:
    """A path as a user gives it. A leading ~ is a home folder, even where no shell has expanded it."""
    return Path(os.path.expanduser(os.fsdecode(path)))


@contextmanager
def replacing(path: Path, *, durable: bool = False, tidy: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole.

    Args:
        durable: also waits for the disk.
        tidy: first removes what killed writers left in the folder, which takes a listing of it.
    """
    path = user_path(path)
    if path.exists() and not path.is_file():  # a pipe or /dev/null is written to, never replaced
        with open(path, "wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    if tidy:
        remove_abandoned_files(path.parent)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with _new_file(partial) as file:
            with suppress(OSError):  # Where locks do not work, nobody takes the file for abandoned either.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if isinstance(file.name, int):
                # Naming a folder's descriptor makes Python call linkat, which alone follows this link.
                os.link(f"/proc/self/fd/{file.name}", partial, src_dir_fd=file.name)
            with suppress(OSError):
                shutil.copymode(path, partial)
            os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _new_file(partial: Path) -> BinaryIO:
    """A file with no name yet, which vanishes if its process is killed, where the file system has those."""
    if os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return open(os.open(partial.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return open(partial, "xb")


def remove_abandoned_files(folder: Path) -> None:
    """Remove the partial files of `replacing` whose writers have died, and so no longer hold their locks."""
    for partial in folder.glob(_PARTIAL_FILES):
        with suppress(OSError), open(partial, "r+b") as file:
            # A writer takes its lock just after it makes the file, so an empty one may be in use.
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()
