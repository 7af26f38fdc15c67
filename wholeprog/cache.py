"""The checksummed disk cache. Past its size limit, the entries that were used longest ago go."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from wholeprog.errors import PlanError
from wholeprog.files import remove_abandoned_files, replacing, user_path

__all__: list[str] = []

_DIGEST_BYTES = hashlib.sha256().digest_size
_DEFAULT_LIMIT_MIB = 4096
_BLOCK_BYTES = 4096  # the least room that a file takes
# The folder is measured, on average, each time that this share of the limit has been written.
_SHARE_BETWEEN_TRIMS = 1 / 32
_SHARE_AFTER_TRIM = 3 / 4
# $WHOLEPROG_CACHE may name a folder that holds other things too, so only files named by `cache_key` go.
_ENTRIES = "[0-9a-f]" * (2 * _DIGEST_BYTES)


def cache_directory() -> Path:
    if chosen := os.environ.get("WHOLEPROG_CACHE"):
        return user_path(chosen)
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "wholeprog"


def cache_limit() -> int:
    """In bytes."""
    chosen = os.environ.get("WHOLEPROG_CACHE_MIB") or str(_DEFAULT_LIMIT_MIB)
    if not chosen.isdecimal():
        raise PlanError(f"WHOLEPROG_CACHE_MIB is {chosen!r}, and must be a whole number of MiB")
    return int(chosen) << 20


def cache_key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def fetch(kind: str, key: str) -> bytes | None:
    """The stored bytes, or None if they are absent, unreadable or damaged."""
    path = cache_directory() / kind / key
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # The time of modification stands for that of the last use.
    payload = entry[_DIGEST_BYTES:]
    return payload if entry[:_DIGEST_BYTES] == _checksum(key, payload) else None


def store(kind: str, key: str, payload: bytes) -> None:
    """Keep bytes for `fetch`. A cache that cannot be written only costs time, so that is no error."""
    folder, limit, checksum = cache_directory() / kind, cache_limit(), _checksum(key, payload)
    size = max(len(checksum) + len(payload), _BLOCK_BYTES)
    if size > limit:
        return
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / key, tidy=False) as file:
            file.write(checksum + payload)
        # The checksum serves as a die, so that processes need share no running total.
        if int.from_bytes(checksum[:4]) / 2**32 < size / (limit * _SHARE_BETWEEN_TRIMS):
            _trim(limit)


def _trim(limit: int) -> None:
    entries = []
    for folder in filter(Path.is_dir, cache_directory().iterdir()):
        remove_abandoned_files(folder)
        for path in folder.glob(_ENTRIES):
            with suppress(OSError):  # Another process may be trimming too.
                status = path.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    total = sum(size for _, size, _ in entries)
    if total <= limit:
        return
    for _, size, path in sorted(entries)[:-1]:
        if total <= limit * _SHARE_AFTER_TRIM:
            break
        with suppress(OSError):
            path.unlink()
        total -= size


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    payload = fetch(kind, key)
    if payload is None:
        payload = build()
        store(kind, key, payload)
    return payload


def _checksum(key: str, payload: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return digest.digest()
