"""Expressions in a .wplan file: one list of atoms, each after those that it is made of.

A sum names its atoms by their places in the list, so one that is used often is stored once.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from construct import Error as Refused
from construct import Flag, If, Int8ul, Struct, Switch, VarInt, ZigZag, this

from wholeprog.dtypes import checked_dtype, is_float
from wholeprog.image.wplan_layout import BLOB, TEXT, list_of
from wholeprog.plan.algebra import (
    MAX_BITS,
    OPERATORS,
    Atom,
    Entries,
    FloatBits,
    Index,
    Lookup,
    Operation,
    Sum,
)
from wholeprog.plan.declarations import ScalarDeclaration

SUM = Struct("constant" / ZigZag, "terms" / list_of(Struct("atom" / VarInt, "factor" / ZigZag)))

INDEX, SCALAR, OPERATION, LOOKUP, FLOAT_BITS = 1, 2, 3, 4, 5
_ATOMS = {
    INDEX: Struct("count" / VarInt, "limited" / Flag, "limit" / If(this.limited, SUM)),
    SCALAR: Struct("name" / TEXT),
    OPERATION: Struct("symbol" / TEXT, "left" / SUM, "right" / SUM),
    LOOKUP: Struct("table" / VarInt, "position" / SUM),
    FLOAT_BITS: Struct("dtype" / TEXT, "operand" / SUM),
}
EXPRESSIONS = Struct(
    "tables" / list_of(Struct("signed" / Flag, "values" / BLOB)),  # each value is 8 bytes
    "atoms" / list_of(Struct("kind" / Int8ul, "rest" / Switch(this.kind, _ATOMS, Refused))),
)


class ExpressionWriter:
    """Gives the fields of sums, and gathers their atoms into `fields`."""

    def __init__(self) -> None:
        self.fields: dict[str, list[dict[str, Any]]] = {"tables": [], "atoms": []}
        self._numbers: dict[Atom, int] = {}
        self._tables: dict[Entries, int] = {}

    def sum(self, value: Sum | int) -> dict[str, Any]:
        if isinstance(value, int):
            return {"constant": value, "terms": []}
        for atom in value.atoms() if not value.terms.keys() <= self._numbers.keys() else ():
            self.atom(atom)
        terms = [{"atom": self._numbers[atom], "factor": factor} for atom, factor in value.terms.items()]
        return {"constant": value.constant, "terms": terms}

    def atom(self, atom: Atom) -> int:
        if atom not in self._numbers:
            kind, rest = self._atom_fields(atom)
            self._numbers[atom] = len(self._numbers)
            self.fields["atoms"].append({"kind": kind, "rest": rest})
        return self._numbers[atom]

    def _atom_fields(self, atom: Atom) -> tuple[int, dict[str, Any]]:
        match atom:
            case Index():
                return INDEX, {
                    "count": atom.count,
                    "limited": bool(atom.limit),
                    "limit": atom.limit and self.sum(atom.limit),
                }
            case Operation():
                return OPERATION, {
                    "symbol": atom.symbol,
                    "left": self.sum(atom.left),
                    "right": self.sum(atom.right),
                }
            case Lookup():
                return LOOKUP, {"table": self._table(atom.entries), "position": self.sum(atom.operands[0])}
            case FloatBits():
                return FLOAT_BITS, {"dtype": atom.dtype.name, "operand": self.sum(atom.operands[0])}
        return SCALAR, {"name": atom.name}

    def _table(self, entries: Entries) -> int:
        if entries not in self._tables:
            self._tables[entries], signed = len(self._tables), entries.values.dtype.kind == "i"
            self.fields["tables"].append(
                {"signed": signed, "values": entries.values.astype("<i8" if signed else "<u8").tobytes()}
            )
        return self._tables[entries]


class ExpressionReader:
    """Rebuilds the atoms. What is malformed raises ValueError, LookupError or PlanError."""

    def __init__(self, fields: Any, scalars: Iterable[ScalarDeclaration]) -> None:
        self._scalars = {scalar.name: scalar for scalar in scalars}
        self._tables = [
            Entries(np.frombuffer(each["values"], "<i8" if each.signed else "<u8")) for each in fields.tables
        ]
        self._atoms: list[Atom] = []
        for each in fields.atoms:
            self._atoms.append(self._atom(each.kind, each.rest))

    def sum(self, fields: Any) -> Sum:
        if any(
            each.bit_length() > MAX_BITS
            for each in (fields.constant, *(term.factor for term in fields.terms))
        ):
            raise ValueError("an expression holds a number that is too large")
        return Sum(
            fields.constant, {self._atoms[term.atom]: term.factor for term in fields.terms if term.factor}
        )

    def index(self, number: int) -> Index:
        if not isinstance(atom := self._atoms[number], Index):
            raise ValueError("a repeat's index is some other kind of atom")
        return atom

    def _atom(self, kind: int, rest: Any) -> Atom:
        if kind == INDEX and rest["count"] < 1 << 62:
            return Index(rest["count"], self.sum(rest.limit) if rest.limited else None)
        if kind == SCALAR:
            return self._scalars[rest.name]
        if kind == OPERATION and rest.symbol in OPERATORS:
            return Operation(rest.symbol, self.sum(rest.left), self.sum(rest.right))
        if kind == LOOKUP and len(self._tables[rest.table].values):
            return Lookup(self._tables[rest.table], self.sum(rest.position))
        if (
            kind == FLOAT_BITS
            and rest.dtype.isidentifier()
            and is_float(dtype := checked_dtype(rest.dtype, "an expression"))
            and dtype.itemsize <= 8
        ):
            return FloatBits(dtype, self.sum(rest.operand))
        raise ValueError("an expression is malformed")
