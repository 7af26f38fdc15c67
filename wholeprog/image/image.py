"""An image: the four tables of a realized plan, with their recipes and symbols."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.image.description import SIZE_LIMIT, Description
from wholeprog.image.recipe import Recipe, literal
from wholeprog.image.sites import Bytes, Sites
from wholeprog.image.symbols import Anchor, TableName
from wholeprog.image.wplan import parse_wplan, read_wplan, recipe_bytes, wplan_parts, write_wplan
from wholeprog.plan.layout import Layout
from wholeprog.qmd.versions import qmd_version
from wholeprog.validation import checked_integer


class Image:
    """Immutable. `Plan.realize` and `Image.load` make one; a table is expanded when it is first read."""

    def __init__(self, description: Description, tables: Mapping[TableName, Bytes] | None = None) -> None:
        self.description = description
        self._tables = dict(tables or {})

    def __repr__(self) -> str:
        return (
            f"<Image for {self.target}: {self.launch_count} launches, {self.description.table_bytes} bytes>"
        )

    @property
    def target(self) -> Target:
        return self.description.target

    @property
    def layout(self) -> Layout:
        return self.description.layout

    @property
    def launch_count(self) -> int:
        return self.description.launch_count

    @property
    def program(self) -> memoryview:
        """Machine code, then a parameter block for each launch."""
        return self.table(TableName.PROGRAM).data.toreadonly()

    @property
    def qmd(self) -> memoryview:
        """A QMD for each launch, then the parameter blocks that spilled."""
        return self.table(TableName.QMD).data.toreadonly()

    @property
    def pushbuffer(self) -> memoryview:
        return self.table(TableName.PUSHBUFFER).data.toreadonly()

    @property
    def gpfifo(self) -> memoryview:
        return self.table(TableName.GPFIFO).data.toreadonly()

    def table(self, name: TableName) -> Bytes:
        if name not in self._tables:
            self._tables[name] = self.description.recipes[name].expanded()
        return self._tables[name]

    def recipe(self, table: str) -> bytes:
        """The compact form of "program", "qmd", "pushbuffer" or "gpfifo", as docs/wplan.md spells it.

        `wholeprog.realize.expand_recipe` gives the table back.
        """
        names = [name.name.lower() for name in TableName]
        if table not in names:
            raise PlanError(f"an image has no table {table!r}; it has {names}")
        return recipe_bytes(self.description.recipes[names.index(table)])

    def qmd_column(self, quantity: str) -> NDArray[np.uint64]:
        """One quantity, or one field by NVIDIA's name, of every launch's QMD, in ordinal order."""
        if not self.launch_count:
            return np.zeros(0, np.uint64)
        version = qmd_version(self.target)
        field = version.quantities.get(quantity) or version.layout[quantity]
        byte = min(field.low // 8, version.size - 8)
        words = Sites.at(byte, (self.launch_count, version.slot)).words(self.table(TableName.QMD), 8).read()
        column: NDArray[np.uint64] = (
            (words[:, 0] >> (field.low - 8 * byte)) & (field.mask >> field.low)
        ) << field.shift
        return column

    @cached_property
    def parameter_addresses(self) -> NDArray[np.uint64]:
        """Each launch's parameter block, in ordinal order: where a host writes run-time words."""
        addresses = self.qmd_column("bank0_address")
        addresses.flags.writeable = False
        return addresses

    def parameter_words(self, byte_offset: int) -> NDArray[np.uint64]:
        """The u64 at a byte offset of each launch's bank 0. Bytes past the bank's extent read as 0."""
        offset = min(checked_integer(byte_offset, "a parameter word's offset", 0), 1 << 32)
        present = np.clip(self.qmd_column("bank0_size").astype(np.int64) - offset, 0, 8)
        words = np.zeros((self.launch_count, 8), np.uint8)
        for name in (TableName.PROGRAM, TableName.QMD):
            table = self.table(name)
            starts = self.parameter_addresses.astype(np.int64) - self.description.anchors[Anchor[name.name]]
            inside = (starts >= 0) & (starts + offset + present <= len(table))
            for byte in range(8):
                chosen = inside & (present > byte)
                words[chosen, byte] = table[starts[chosen] + offset + byte]
        return words.view("<u8")[:, 0]

    @property
    def manifest(self) -> str:
        """A line a launch: ordinal, source identity and region identity, separated by tabs."""
        endings = [f"\t{label.source}\t{label.region}\n" for label in self.description.labels]
        numbers = self.description.label_numbers().tolist()
        return "".join([f"{ordinal}{endings[number]}" for ordinal, number in enumerate(numbers)])

    def with_tables(self, **tables: Any) -> Image:
        """This image with other bytes of the same size for some tables, to test a device or a verifier."""
        recipes = list(self.description.recipes)
        for name, data in tables.items():
            recipes[TableName[name.upper()]] = Recipe([literal(bytes(data))])
        return Image(replace(self.description, recipes=tuple(recipes)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .wplan file. If that fails, a file already there is left whole."""
        write_wplan(self.description, path)

    def __reduce__(self) -> tuple[Callable[[bytes, int], Image], tuple[bytes, int]]:
        """Worker processes get an image as the bytes of its file."""
        data = b"".join(wplan_parts(self.description))
        return _from_bytes, (data, max(SIZE_LIMIT, self.description.table_bytes))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, size_limit: int = SIZE_LIMIT) -> Image:
        """Read a .wplan file. Nothing in it is executed, and its tables may not pass `size_limit` bytes."""
        return cls(read_wplan(path, size_limit))


def _from_bytes(data: bytes, size_limit: int) -> Image:
    return Image(parse_wplan(data, size_limit))
