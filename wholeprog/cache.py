"""The checksummed disk cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from wholeprog.files import replacing

__all__: list[str] = []

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("WHOLEPROG_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "wholeprog"


def cache_key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def fetch(kind: str, key: str) -> bytes | None:
    """The stored bytes, or None if they are absent, unreadable or damaged."""
    try:
        entry = (cache_directory() / kind / key).read_bytes()
    except OSError:
        return None
    payload = entry[_DIGEST_BYTES:]
    return payload if entry[:_DIGEST_BYTES] == _checksum(key, payload) else None


def store(kind: str, key: str, payload: bytes) -> None:
    """Keep bytes for `fetch`. A cache that cannot be written only costs time, so that is no error."""
    folder = cache_directory() / kind
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / key) as file:
            file.write(_checksum(key, payload) + payload)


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
