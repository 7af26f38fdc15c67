"""Writing a file so that a reader sees the old one or the new one, whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def user_path(path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> Path:
    """A path as a user gives it. A leading ~ is a home folder, even where no shell has expanded it."""
    return Path(os.path.expanduser(os.fsdecode(path)))


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. `durable` also waits for the disk."""
    if path.exists() and not path.is_file():  # a pipe or /dev/null is written to, never replaced
        with open(path, "wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
