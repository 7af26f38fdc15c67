"""The .wplan format, as construct layouts. docs/wplan.md describes it. Integers are little-endian.

A released version never changes. Version 2 is version 1 followed by named extensions, which
wplan_extensions.py lists, and it has two more kinds of edit.
"""

from __future__ import annotations

from typing import Any

from construct import (
    Bytes,
    Const,
    Flag,
    GreedyBytes,
    If,
    Int8ul,
    Int32ul,
    Int64ul,
    LazyBound,
    Prefixed,
    PrefixedArray,
    Struct,
    Switch,
    Terminated,
    VarInt,
    ZigZag,
    this,
)
from construct import Error as Refused
from construct import PascalString as String

# The bytes that catch a transfer in text mode, as PNG's signature does.
MAGIC = b"\x89WPLAN\r\n"
VERSION = 2

# The same in every version. The digest is SHA-256 of the whole file with the digest itself left out.
PREAMBLE = Struct("magic" / Const(MAGIC), "version" / Int32ul, "digest" / Bytes(32))
# Then the description, compressed with zlib, and then the storages' contents as they are.
SIZES = Struct("packed" / Int64ul, "unpacked" / Int64ul, "contents" / Int64ul)


def list_of(member: Any) -> Any:
    return PrefixedArray(VarInt, member)


TEXT = String(VarInt, "utf8")
BLOB = Prefixed(VarInt, GreedyBytes)
_TERMS = list_of(Struct("name" / TEXT, "factor" / ZigZag))

# `gaps` holds i64s: the first start, then each start less the one before.
SITES = Struct("gaps" / BLOB, "dims" / list_of(Struct("count" / VarInt, "stride" / VarInt)))

DELTA, SHIFT, FRAMES, SOME_FRAMES, SMOOTH_FRAMES = 1, 2, 3, 4, 5
_EDITS = {
    DELTA: Struct("deltas" / BLOB, "divisor" / VarInt, "modulus" / VarInt),
    SHIFT: Struct("amount" / Int64ul),
    FRAMES: Struct("columns" / VarInt, "rows" / BLOB),  # each value is `size` bytes
    SOME_FRAMES: Struct("columns" / VarInt, "rows" / BLOB, "passes" / BLOB),  # each pass is an i64
    SMOOTH_FRAMES: Struct("columns" / VarInt, "order" / Int8ul, "rows" / BLOB),  # see wplan_differences.py
}
_EDIT = Struct("kind" / Int8ul, "size" / Int8ul, "sites" / SITES, "rest" / Switch(this.kind, _EDITS, Refused))

LITERAL, ZEROS, REPEATED, EXCERPT = 1, 2, 3, 4
_INNER = LazyBound(lambda: RECIPE)
_BLOCKS = {
    LITERAL: Struct("data" / BLOB),
    ZEROS: Struct(),
    REPEATED: Struct("count" / VarInt, "record" / _INNER, "edits" / list_of(_EDIT)),
    EXCERPT: Struct("start" / VarInt, "whole" / _INNER),
}
RECIPE: Any = list_of(Struct("kind" / Int8ul, "size" / VarInt, "rest" / Switch(this.kind, _BLOCKS, Refused)))

UNKNOWN, NOT_POINTER, POINTER = 0, 1, 2
_PARAMETER = Struct("offset" / VarInt, "size" / VarInt, "name" / TEXT, "dtype" / TEXT, "pointer" / Int8ul)
_KERNEL = Struct(
    "name" / TEXT,
    "offset" / VarInt,
    "size" / VarInt,
    "registers" / VarInt,
    "barriers" / VarInt,
    "static_shared" / VarInt,
    "stack" / VarInt,
    "parameters" / list_of(_PARAMETER),
    "lines" / list_of(Struct("offset" / VarInt, "file" / TEXT, "line" / VarInt)),
    "storages" / list_of(VarInt),
    "branch_targets" / list_of(Struct("offset" / VarInt, "targets" / list_of(VarInt))),
)
_STORAGE = Struct(
    "name" / TEXT,
    "role" / Int8ul,
    "bank" / Int8ul,  # 0 for none: bank 0 is never a storage
    "address" / VarInt,
    "dtype" / TEXT,
    "shape" / list_of(VarInt),
    "contents" / VarInt,  # how many bytes of the file's last part are its
    "pointers" / list_of(Struct("offset" / VarInt, "anchor" / VarInt)),
)
_BATCH_LOOP = Struct(
    "passes" / VarInt, "entry_stride" / VarInt, "reference_stride" / ZigZag, "semaphore_stride" / VarInt
)
_BATCH = Struct(
    "name" / TEXT,
    "entry" / VarInt,
    "semaphore" / VarInt,
    "references" / list_of(Struct("start" / VarInt, "stop" / VarInt)),
    "profiled" / Flag,
    "profile" / If(this.profiled, VarInt),
    "loops" / list_of(_BATCH_LOOP),
)
_PLACE = ("table" / Int8ul, "size" / Int8ul, "sites" / SITES)

_VERSION_1 = (
    "target" / TEXT,
    "dispatch" / TEXT,
    "anchors" / list_of(VarInt),
    "region_alignment" / VarInt,
    "compute_class" / VarInt,
    "spa_version" / VarInt,
    "semaphore_bytes" / VarInt,
    "local_bytes" / VarInt,
    "passes" / VarInt,
    "recipes" / list_of(RECIPE),
    "label_recipe" / RECIPE,
    "labels" / list_of(Struct("source" / TEXT, "region" / TEXT, "kernel" / VarInt)),
    "kernels" / list_of(_KERNEL),
    "batches" / list_of(_BATCH),
    "storages" / list_of(_STORAGE),
    "variables"
    / list_of(Struct("name" / TEXT, "storage" / VarInt, "offset" / VarInt, "size" / VarInt, "dtype" / TEXT)),
    "scalars" / list_of(Struct("name" / TEXT, "dtype" / TEXT)),
    "bounds" / list_of(Struct("terms" / _TERMS, "least" / ZigZag, "most" / ZigZag, "reason" / TEXT)),
    "anchored_sites" / list_of(Struct(*_PLACE, "anchor" / VarInt, "shift" / Int8ul, "scale" / VarInt)),
    "scalar_sites" / list_of(Struct(*_PLACE, "terms" / _TERMS)),
)
_EXTENSIONS = "extensions" / list_of(Struct("name" / TEXT, "data" / BLOB))
DESCRIPTIONS = {1: Struct(*_VERSION_1, Terminated), 2: Struct(*_VERSION_1, _EXTENSIONS, Terminated)}
