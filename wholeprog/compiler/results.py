"""A compiler's answer, and when the disk cache may give it again."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from wholeprog.cache import cache_key, fetch, store

_CACHE_KIND = "compiled-3"

# A failure is kept only if it blames a line of the source or the PTX, and does not blame the machine.
_BLAMES_A_LINE = re.compile(r"\(\d+\): error|#error directive|, line \d+; (error|fatal)")
_BLAMES_THE_MACHINE = re.compile(
    r"(?i)out of memory|alloc(ate|ation fail)|bad_alloc|internal (compiler )?error|signal|no space"
    r"|too many open|(could not|cannot) open"
)
# File times tick coarsely, so a file that changed this shortly before a compilation may have changed in it.
_CLOCK_TICK_NANOSECONDS = 20_000_000


@dataclass(frozen=True)
class Compiled:
    """What a compiler made, or why it made nothing.

    Attributes:
        output: a cubin, unless the options asked for something else.
        symbols: for each name expression, the symbol that it stands for.
        read: the files and folders that the compiler read from the disk, or None where that is unknown.
    """

    succeeded: bool
    log: str
    output: bytes = b""
    symbols: dict[str, str] = field(default_factory=dict)
    read: Sequence[str] | None = None

    def packed(self) -> bytes:
        return json.dumps([self.succeeded, self.log, self.symbols, self.read]).encode() + b"\n" + self.output

    @staticmethod
    def unpacked(data: bytes) -> Compiled:
        heading, _, output = data.partition(b"\n")
        succeeded, log, symbols, read = json.loads(heading)
        return Compiled(succeeded, log, output, symbols, read)

    @property
    def is_repeatable(self) -> bool:
        """Failures count too, since source for one target fails on the others each time that it is loaded."""
        return self.succeeded or bool(
            _BLAMES_A_LINE.search(self.log)
            and not _BLAMES_THE_MACHINE.search(_without_quoted_source(self.log))
        )


def _without_quoted_source(log: str) -> str:
    return re.sub(r'(?m)^\s.*|"[^"\n]*"', "", log)


def through_cache(run: Callable[[], Compiled], inputs: Sequence[object]) -> Compiled:
    """The last answer for these inputs if nothing that the compiler read has changed, or else a new one."""
    # The host's machine decides, among other things, whether plain `char` is signed.
    key = cache_key(json.dumps(inputs), platform.machine())
    if (entry := fetch(_CACHE_KIND, key)) is not None:
        stamps, _, packed = entry.partition(b"\n")
        compiled = Compiled.unpacked(packed)
        if _stamps(compiled.read or ()) == json.loads(stamps):
            return compiled

    started = time.time_ns() - _CLOCK_TICK_NANOSECONDS
    compiled = run()
    if compiled.read is not None and compiled.is_repeatable:
        found = _stamps(compiled.read)
        if all(stamp and stamp[-1] < started for stamp in found):
            store(_CACHE_KIND, key, json.dumps(found).encode() + b"\n" + compiled.packed())
    return compiled


def _stamps(paths: Sequence[str]) -> list[list[int] | None]:
    """No edit keeps a file's time of change. The wheels' own headers are covered by their versions."""
    wheels = tuple(f"{folder}/" for folder in _wheel_folders())
    return [_stamp(path) for path in paths if not path.startswith(wheels)]


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_ctime_ns]


@cache
def _wheel_folders() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


@cache
def compiler_versions() -> tuple[str, ...]:
    """NVIDIA's installed wheels. Listing them is far quicker than importlib.metadata."""
    found = (path for folder in _wheel_folders() for path in folder.parent.glob("nvidia_*.dist-info"))
    return tuple(sorted(path.stem for path in found))
