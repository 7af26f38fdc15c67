"""Reads and writes .wplan files: the envelope round a description, with its version and checksum."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from construct import ConstructError, FocusedSeq, Terminated

from wholeprog.errors import Error, FileError, PlanError
from wholeprog.files import replacing, user_path
from wholeprog.image.consistency import check_consistent, check_recipe
from wholeprog.image.description import SIZE_LIMIT, Description, check_size
from wholeprog.image.recipe import Recipe
from wholeprog.image.wplan_extensions import extension_fields, with_extensions
from wholeprog.image.wplan_fields import description_fields, description_from, recipe_fields, recipe_from
from wholeprog.image.wplan_layout import DESCRIPTIONS, MAGIC, PREAMBLE, RECIPE, SIZES, VERSION

_HEADER_BYTES: int = PREAMBLE.sizeof() + SIZES.sizeof()
_READ_BYTES = 1 << 16
_SYMBOL_BYTES = 256 << 20  # what a description may hold beyond its literals, which the size limit bounds


def write_wplan(description: Description, path: str | os.PathLike[str]) -> None:
    parts = wplan_parts(description)
    try:
        with replacing(_path(path), durable=True) as file:
            file.writelines(parts)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def wplan_parts(description: Description) -> list[bytes | memoryview]:
    """The file, in pieces, so that buffers' contents are not copied."""
    try:
        check_consistent(description)
    except ValueError as error:
        raise Error(f"internal error: the image is not saved, since it would not load: {error}") from error
    fields = {**description_fields(description), "extensions": extension_fields(description)}
    unpacked = DESCRIPTIONS[VERSION].build(fields)
    packed = zlib.compress(unpacked)
    contents = [storage.contents for storage in description.storages]
    sizes = SIZES.build(
        {"packed": len(packed), "unpacked": len(unpacked), "contents": sum(map(len, contents))}
    )
    parts = [sizes, packed, *contents]
    return [PREAMBLE.build({"version": VERSION, "digest": digest(VERSION, parts)}), *parts]


def digest(version: int, parts: Iterable[bytes | memoryview]) -> bytes:
    """Of the magic, the version and everything after the digest."""
    state = hashlib.sha256(MAGIC + version.to_bytes(4, "little"))
    for part in parts:
        state.update(part)
    return state.digest()


def read_wplan(path: str | os.PathLike[str], size_limit: int) -> Description:
    try:
        with open(_path(path), "rb") as file:
            # It may hold gigabytes, so it is read into one growing buffer, which its storages then share.
            data = bytearray(file.read(len(MAGIC)))
            while data.startswith(MAGIC) and (piece := file.read(_READ_BYTES)):
                data += piece
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    try:
        return parse_wplan(data, size_limit)
    except PlanError as error:
        raise FileError(f"{path}: {error}") from error


def parse_wplan(data: bytes | bytearray, size_limit: int) -> Description:
    start = bytes(data[: len(MAGIC)])
    if not start or not MAGIC.startswith(start):
        raise FileError(f"it is not a .wplan file: it starts with {start!r}" if start else "it is empty")
    if len(data) < _HEADER_BYTES:
        raise FileError(
            f"it is truncated: it has {len(data)} bytes, and the header alone has {_HEADER_BYTES}"
        )
    preamble, whole = PREAMBLE.parse(data[:_HEADER_BYTES]), memoryview(data).toreadonly()
    if preamble.version not in DESCRIPTIONS:
        raise FileError(
            f"it is version {preamble.version} of the format, and this wholeprog reads up to version "
            f"{VERSION}; it comes from a newer release, or is damaged"
        )
    sizes = SIZES.parse(whole[PREAMBLE.sizeof() : _HEADER_BYTES])
    if (stated := _HEADER_BYTES + sizes.packed + sizes.contents) != len(data):
        cause = "truncated" if len(data) < stated else "damaged"
        raise FileError(f"it is {cause}: it has {len(data):,} bytes, and its header states {stated:,}")
    if digest(preamble.version, [whole[PREAMBLE.sizeof() :]]) != preamble.digest:
        raise FileError("it is damaged: its checksum does not match")
    check_size((sizes.unpacked - _SYMBOL_BYTES) // 2, size_limit)

    packed, contents = whole[_HEADER_BYTES:][: sizes.packed], whole[_HEADER_BYTES + sizes.packed :]
    with _refusing_malformed("it"):
        unpacked = zlib.decompressobj().decompress(packed, sizes.unpacked + 1)
        if len(unpacked) != sizes.unpacked:
            raise ValueError(
                f"its description does not have the {sizes.unpacked:,} bytes that its header states"
            )
        fields = DESCRIPTIONS[preamble.version].parse(unpacked)
        description = with_extensions(description_from(fields, contents), fields.get("extensions", ()))
        check_size(description.table_bytes, size_limit)
        check_consistent(description)
    return description


def recipe_bytes(recipe: Recipe) -> bytes:
    """A recipe on its own, spelled as a .wplan file's description spells it."""
    return bytes(RECIPE.build(recipe_fields(recipe)))


def expand_recipe(data: bytes, *, size_limit: int = SIZE_LIMIT) -> memoryview:
    """The table that the bytes from `Image.recipe` describe. It may not pass `size_limit` bytes."""
    with _refusing_malformed("the recipe"):
        recipe = recipe_from(FocusedSeq("recipe", "recipe" / RECIPE, Terminated).parse(data))
        check_size(recipe.size, size_limit)
        check_recipe(recipe)
    return recipe.expanded().data


@contextmanager
def _refusing_malformed(what: str) -> Iterator[None]:
    try:
        yield
    except (ConstructError, zlib.error, ValueError, OverflowError, RecursionError) as error:
        cause = str(error).splitlines()[-1] if str(error) else "bad field"
        raise FileError(f"{what} is malformed: {cause}") from error


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"expected the path of a .wplan file, not {type(path).__name__}")
    if "\0" in str(path):
        raise FileError(f"the path {str(path)!r} holds a NUL character")
    return user_path(path)
