"""How two images differ, field by field."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wholeprog.cache import cache_key
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.image.dump import DecodedValue, Dump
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
        "GPFIFO entries": description.entry_count,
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
    facts |= {
        f"range of {each.reason}": (each.value, each.least, each.most) for each in description.requirements
    }
    facts |= {
        f"words computed from {each.table.name.lower()} + {each.sites.first:#x}": each.value
        for each in description.computed_sites
    }
    facts |= {
        f"words set from {each.table.name.lower()} + {each.sites.first:#x}": each.terms
        for each in description.scalar_sites
    }
    facts |= {
        f"temporary {each.name}": f"{each.size} bytes at {each.offset:#x}" for each in description.temporaries
    }
    return {name: str(value) for name, value in facts.items()}


def _decoded(one: Dump, other: Dump) -> Iterator[Difference]:
    left, right = one.image.description, other.image.description
    for kernel, other_kernel in (
        zip(left.kernels, right.kernels, strict=False) if left.target.isa == right.target.isa else ()
    ):
        code, other_code = one.code_bytes(kernel), other.code_bytes(other_kernel)
        for at in range(0, min(kernel.size, other_kernel.size), INSTRUCTION_BYTES):
            if code[at : at + INSTRUCTION_BYTES] != other_code[at : at + INSTRUCTION_BYTES]:
                pair = _texts([one.instruction(kernel, at)]), _texts([other.instruction(other_kernel, at)])
                yield from _compare(f"kernel {kernel.name}", *pair)

    labels = zip(left.label_numbers().tolist(), right.label_numbers().tolist(), strict=False)
    same_tables = all(
        np.array_equal(one.image.table(name), other.image.table(name))
        for name in (TableName.PROGRAM, TableName.QMD)
    )
    other_effects = left.effects and right.effects and _effect_facts(one) != _effect_facts(other)
    for ordinal, (number, other_number) in enumerate(labels):
        source, other_source = left.labels[number].source, right.labels[other_number].source
        if source != other_source:
            yield Difference(f"launch {ordinal}", "name", source, other_source)
        if other_effects and one.touches(ordinal) != other.touches(ordinal):
            touched = ("; ".join(dump.touches(ordinal)) or _ABSENT for dump in (one, other))
            yield Difference(f"launch {ordinal} ({source})", "effects", *touched)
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

    for number in range(min(left.batch_count, right.batch_count)):
        yield from _compare(f"batch {number}", _batch_facts(one, number), _batch_facts(other, number))
        for ours, theirs in zip(one.segments_of(number), other.segments_of(number), strict=False):
            where = f"batch {number}" + f", entry {ours.entry}" * bool(left.feeds)
            yield from _compare(where, _entry_facts(one, ours.entry), _entry_facts(other, theirs.entry))
            if one.segment_bytes(ours.entry) != other.segment_bytes(theirs.entry):
                for word, twin in zip(one.segment(ours.entry), other.segment(theirs.entry), strict=False):
                    if (word.name, word.value) != (twin.name, twin.value):
                        texts = (f"{each.name} {_text(each)}" for each in (word, twin))
                        yield Difference(where, f"word {word.offset // 4}", *texts)


def _effect_facts(dump: Dump) -> tuple[bytes, str]:
    """The same for two images whose launches have the same effects, and quick to compare."""
    description = dump.image.description
    accesses = [(each.accesses, each.anything) for each in description.effects]
    return description.effect_recipe.expanded().tobytes(), repr(accesses)


def _batch_facts(dump: Dump, number: int) -> dict[str, str]:
    description = dump.image.description
    lines = dump.feed_lines(number) if description.feeds else []
    loops = {f"feed line {at}": line.strip() for at, line in enumerate(lines) if line.endswith(":")}
    return {"name": description.batch_at(number)[0].name, **loops}


def _entry_facts(dump: Dump, index: int) -> dict[str, str]:
    address, size = dump.segment_place(index)
    return {"GPFIFO address": f"{address:#x}", "GPFIFO size": f"{size} bytes"}


def _text(entry: DecodedValue) -> str:
    return f"{entry.value:#x}" + (f" ({entry.meaning})" if entry.meaning else "")


def _texts(entries: Iterable[DecodedValue]) -> dict[str, str]:
    return {entry.name: _text(entry) for entry in entries}


def _compare(where: str, left: Mapping[str, str], right: Mapping[str, str]) -> Iterator[Difference]:
    for field in {**left, **right}:
        if left.get(field) != right.get(field):
            yield Difference(where, field, left.get(field, _ABSENT), right.get(field, _ABSENT))
