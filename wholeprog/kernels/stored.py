"""What the catalog's stored files share: a named, versioned JSON document, and errors that name the file."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wholeprog.errors import FileError
from wholeprog.files import replacing

_DAMAGE = (ValueError, TypeError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class StoredFormat:
    """A kind of stored file. `version` is the one that is written. Earlier ones must stay readable."""

    name: str
    version: int

    def document(self, **fields: object) -> dict[str, object]:
        return {"format": self.name, "version": self.version, **fields}

    def parsed(self, data: bytes) -> dict[str, Any]:
        document = json.loads(data)
        name, version = typed(document, format=str, version=int)
        if name != self.name:
            raise ValueError(f"its format is {name!r}")
        if not 1 <= version <= self.version:
            raise ValueError(f"it has version {version}, and this release reads 1 to {self.version}")
        return dict(document)

    @contextmanager
    def reading(self, path: str | os.PathLike[str]) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise FileError(f"cannot read {str(path)!r} as a {self.name}: {problem}") from error


def typed(fields: Any, /, **types: type) -> list[Any]:
    """These fields of a JSON object, each of exactly its type."""
    if not isinstance(fields, dict):
        raise TypeError(f"{fields!r:.40} stands where an object belongs")
    for name, wanted in types.items():
        if type(fields[name]) is not wanted:
            raise TypeError(f"{name} is {fields[name]!r:.40}, and must be of type {wanted.__name__}")
    return [fields[name] for name in types]


def write(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace a file whole, or not at all."""
    try:
        with replacing(Path(path), durable=True) as file:
            file.write(data)
    except (OSError, ValueError, TypeError) as error:
        raise FileError(f"cannot write {str(path)!r}: {getattr(error, 'strerror', error)}") from error
