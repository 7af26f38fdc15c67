"""A profile, and the files that it can write."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from wholeprog.analysis.page import page
from wholeprog.analysis.timeline import timeline_file
from wholeprog.analysis.timings import TimedRun
from wholeprog.analysis.trace import gzipped, trace_chunks
from wholeprog.errors import FileError
from wholeprog.files import replacing, user_path

FilePath = str | os.PathLike[str]


class Profile(TimedRun):
    """Where the time of one run went, with reports of it. `analysis.profile` makes one."""

    def save_trace(self, path: FilePath) -> None:
        """Every launch, as trace-event JSON for Perfetto. A name that ends in .gz is compressed."""
        chunks = trace_chunks(self)
        _write(path, gzipped(chunks) if Path(path).suffix.lower() == ".gz" else chunks)

    def save_timeline(self, path: FilePath, *, title: str = "", by: str = "kernel") -> None:
        """A stand-alone SVG picture, with a lane for each of the costliest groups."""
        _write(path, [timeline_file(self, str(title), by).encode()])

    def save_html(
        self, path: FilePath, *, title: str = "", by: str = "kernel", transfer_bytes: float | None = None
    ) -> None:
        """A self-contained report: the timeline, a roofline plot and tables."""
        _write(path, [page(self, str(title), by, transfer_bytes).encode()])


def checked_output(path: FilePath) -> Path:
    """A path that a report can be written to, whole, in place of what is there."""
    path = user_path(path)
    if not path.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise FileError(
            f"cannot write {path}: it is " + ("a folder" if path.is_dir() else "not a plain file")
        )
    return path


def _write(path: FilePath, chunks: Iterable[bytes]) -> None:
    try:
        with replacing(checked_output(path)) as file:
            file.writelines(chunks)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
