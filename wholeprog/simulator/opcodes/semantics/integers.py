"""Integer sums, products and extremes."""

from __future__ import annotations

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S32, U32, U64, Value
from wholeprog.simulator.jit.native.ramps import carry_of
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics.definition import (
    INTEGER_TYPES,
    computes,
    flag,
    pick,
    refuse_predicate,
    refuse_results,
)

WIDTHS = {"32": U32, "64": U64}


class Adder:
    """A sum and the carries out of it. The hardware negates by adding ~x and 1, so -0 carries."""

    def __init__(self, op: Op, type_: ir.Type) -> None:
        self.op, self.type = op, type_
        self.total: Value | None = None
        self.carries: list[Value] = []

    def add(self, term: Value) -> None:
        if self.total is None:
            self.total = term
            return
        before, self.total = self.total, self.total + term
        if not self.op.discards("pd") or not self.op.discards("pd2"):
            self.carries.append(carry_of(before, term, self.total))

    def add_as(self, role: str, term: Value) -> None:
        """Add a term, negated or inverted as the operand is."""
        source = self.op.source(role)
        if source.negate:
            self.carries.append(term == 0)
        self.add(-term if source.negate else ~term if source.invert else term)

    def add_operands(self, *roles: str) -> None:
        for role in filter(self.op.has, roles):
            self.add_as(role, self.op.raw(role, self.type))

    def finish(self) -> Value:
        """Add the carries in, and write those out: `pd` if there is one, `pd2` if there are two."""
        if flag(self.op, "x"):
            for role in filter(self.op.has, ("ps", "ps2")):
                self.add(self.op.predicate(role).to(self.type))
        once = twice = ir.FALSE
        for carry in self.carries:
            once, twice = once | carry, twice | once & carry
        self.op.write("pd", once)
        self.op.write("pd2", twice)
        assert self.total is not None
        return self.total


@computes("IADD3 UIADD3 IADD", Unit.INTEGER, "x size")
def add(op: Op) -> None:
    adder = Adder(op, pick(op, "size", WIDTHS))
    adder.add_operands("a", "b", "c")
    op.write("d", adder.finish())


@computes("IMAD UIMAD", Unit.INTEGER, "mode type x")
def multiply_add(op: Op) -> None:
    """WIDE and HI both add a 64-bit `c` to the whole product."""
    mode = pick(op, "mode", {mode: mode for mode in ("LO", "WIDE", "HI")})
    factor, adder = pick(op, "type", {"S32": S32, "U32": U32}), Adder(op, U32 if mode == "LO" else U64)
    if op.is_zero("a") or op.is_zero("b"):
        adder.add(ir.constant(adder.type, 0))
    else:
        adder.add(op.read("a", factor).to(adder.type) * op.read("b", factor).to(adder.type))
    adder.add_operands("c")
    total = adder.finish()
    op.write("d", (total >> 32).to(U32) if mode == "HI" else total)


@computes("LEA ULEA", Unit.INTEGER, "hi x sx32")
def shift_add(op: Op) -> None:
    """`b` plus a word of `c:a << shift`. The sign of `a` applies after the shift."""
    low, amount = op.raw("a"), op.raw("shift") & 31
    if flag(op, "hi"):
        high = (low.bitcast(S32) >> 31).bitcast(U32) if flag(op, "sx32") else op.raw("c")
        shifted = ir.intrinsic("fshl", high, low, amount)
    else:
        shifted = low << amount
    adder = Adder(op, U32)
    adder.add_as("a", shifted)
    adder.add_operands("b")
    op.write("d", adder.finish())


@computes("IABS UIABS", Unit.INTEGER)
def absolute(op: Op) -> None:
    op.write("d", abs(op.read("a", S32)))


@computes("IMNMX UIMNMX", Unit.INTEGER, "type")
def least_or_greatest(op: Op) -> None:
    refuse_results(op, "pd", "pd2")
    refuse_predicate(op, "ps2", unless=False)
    type_ = pick(op, "type", INTEGER_TYPES)
    a, b = op.read("a", type_), op.read("b", type_)
    op.write("d", ir.select(op.predicate("ps"), ir.minimum(a, b), ir.maximum(a, b)))


@computes("VABSDIFF", Unit.INTEGER, "type")
def absolute_difference(op: Op) -> None:
    refuse_results(op, "pd")
    type_ = pick(op, "type", {"S32": S32, "U32": U32})
    a, b = op.read("a", type_), op.read("b", type_)
    op.write("d", (ir.maximum(a, b) - ir.minimum(a, b)).bitcast(U32) + op.read("c"))
