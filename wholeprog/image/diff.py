"""How two images differ, field by field."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wholeprog.cache import cache_key
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.image.dump import Dump, Entry
from wholeprog.image.image import Image
from wholeprog.image.symbols import TableName

_ABSENT = "nothing"


@dataclass(frozen=True)
class Difference:
    where: str
    field: str
    left: str
    right: str

    def __str__(self) -> str:
        return f"{self.where}: {self.field}: {self.left} -> {self.right}"


def differences(left: Image, right: Image) -> Iterator[Difference]:
    """Lazily, since a million launches may all differ. There is none only if the four tables are equal."""
    one, other = Dump(left), Dump(right)
    yield from _compare("image", _facts(one), _facts(other))
    explained = False
    for difference in _decoded(one, other):
        explained = True
        yield difference
    for name in TableName if not explained else ():
        ours, theirs = left.table(name), right.table(name)
        if len(ours) == len(theirs) and len(offsets := np.flatnonzero(ours != theirs)):
            at = int(offsets[0])
            yield Difference(
                f"{name.name.lower()} table", f"byte {at:#x}", f"{ours[at]:#x}", f"{theirs[at]:#x}"
            )


def _facts(dump: Dump) -> dict[str, str]:
    description = dump.image.description
    facts: dict[str, Any] = {
        "target": description.target,
        "dispatch": description.dispatch,
        "launches": description.launch_count,
        "batches": description.batch_count,
    }
    for span in dump.spans:
        facts[f"{span.kind} {span.name}"] = f"{span.detail} {span.size} bytes at {span.address:#x}".strip()
    for storage in description.storages:
        if storage.fill:
            facts[f"contents of {storage.name}"] = f"all {np.frombuffer(storage.fill, storage.dtype)[0]}"
        elif len(storage.contents):
            facts[f"contents of {storage.name}"] = "digest " + cache_key(bytes(storage.contents))[:12]
    facts |= {f"scalar {scalar.name}": scalar.dtype for scalar in description.scalars}
    facts |= {
        f"range of {bound.reason}": (bound.terms, bound.least, bound.most) for bound in description.bounds
    }
    facts |= {
        f"kernel {number}": f"{each.name}, {each.size} bytes"
        for number, each in enumerate(description.kernels)
    }
    return {name: str(value) for name, value in facts.items()}


def _decoded(one: Dump, other: Dump) -> Iterator[Difference]:
    left, right = one.image.description, other.image.description
    for ours, theirs in (
        zip(left.kernels, right.kernels, strict=False) if left.target.isa == right.target.isa else ()
    ):
        code, other_code = one.code_bytes(ours), other.code_bytes(theirs)
        for at in range(0, min(ours.size, theirs.size), INSTRUCTION_BYTES):
            if code[at : at + INSTRUCTION_BYTES] != other_code[at : at + INSTRUCTION_BYTES]:
                pair = _texts([one.instruction(ours, at)]), _texts([other.instruction(theirs, at)])
                yield from _compare(f"kernel {ours.name}", *pair)

    labels = zip(left.label_numbers().tolist(), right.label_numbers().tolist(), strict=False)
    same_tables = all(
        np.array_equal(one.image.table(name), other.image.table(name))
        for name in (TableName.PROGRAM, TableName.QMD)
    )
    for ordinal, (number, other_number) in enumerate(labels):
        source, other_source = left.labels[number].source, right.labels[other_number].source
        if source != other_source:
            yield Difference(f"launch {ordinal}", "name", source, other_source)
        if not same_tables and one.qmd_bytes(ordinal) != other.qmd_bytes(ordinal):
            yield from _compare(
                f"launch {ordinal} ({source}) QMD", _texts(one.qmd(ordinal)), _texts(other.qmd(ordinal))
            )
        if not same_tables and one.block_bytes(ordinal) != other.block_bytes(ordinal):
            yield from _compare(
                f"launch {ordinal} ({source}) bank 0",
                _texts(one.block(ordinal)),
                _texts(other.block(ordinal)),
            )

    for index in range(min(left.batch_count, right.batch_count)):
        yield from _compare(f"batch {index}", _entry_facts(one, index), _entry_facts(other, index))
        if one.segment_bytes(index) != other.segment_bytes(index):
            for word, other_word in zip(one.segment(index), other.segment(index), strict=False):
                if (word.name, word.value) != (other_word.name, other_word.value):
                    field = f"word {word.offset // 4}"
                    yield Difference(
                        f"batch {index}",
                        field,
                        f"{word.name} {_text(word)}",
                        f"{other_word.name} {_text(other_word)}",
                    )


def _entry_facts(dump: Dump, index: int) -> dict[str, str]:
    address, size = dump.segment_place(index)
    name = dump.image.description.batch_at(index)[0].name
    return {"name": name, "GPFIFO address": f"{address:#x}", "GPFIFO size": f"{size} bytes"}


def _text(entry: Entry) -> str:
    return f"{entry.value:#x}" + (f" ({entry.meaning})" if entry.meaning else "")


def _texts(entries: Iterable[Entry]) -> dict[str, str]:
    return {entry.name: _text(entry) for entry in entries}


def _compare(where: str, left: Mapping[str, str], right: Mapping[str, str]) -> Iterator[Difference]:
    for field in {**left, **right}:
        if left.get(field) != right.get(field):
            yield Difference(where, field, left.get(field, _ABSENT), right.get(field, _ABSENT))
