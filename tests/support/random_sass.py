"""Random legal instructions of any form."""

from wholeprog.encoding.sass import CodeOffset, Control, FrozenDict, Instruction, check
from wholeprog.encoding.sass.control import MAX_STALL_WITHOUT_YIELD
from wholeprog.errors import PlanError

_TRIES = 2000


def random_variant(form, rng, **fixed):
    """The form with random modifiers, or None if those in `fixed` go with no others."""
    for _ in range(50):
        chosen = {choice.name: rng.choice(list(choice.codes)) for choice in form.modifiers}
        if variant := form.variant(chosen | fixed):
            return variant
    return None


def covering_variants(form, rng):
    """Few random variants that between them have every value of every modifier."""
    wanted = [(choice.name, value) for choice in form.modifiers for value in choice.codes]
    variants = [random_variant(form, rng)]
    for name, value in wanted:
        if all(variant.modifiers[name] != value for variant in variants):
            variants.append(random_variant(form, rng, **{name: value}))
    return variants


def random_instruction(variant, rng, offset=0):
    """Random operands, guard and control fields, for an instruction `offset` bytes into its code."""
    form = variant.form
    for _ in range(_TRIES):
        operands = {role: random_operand(codec.slot, rng) for role, codec in variant.codecs.items()}
        if variant.target_role:
            operands[variant.target_role] = CodeOffset(offset + 16 * rng.randint(-(1 << 20), 1 << 20))
        guard = random_operand(variant.guard.slot, rng)
        instruction = Instruction(
            form.opcode, variant.modifiers, FrozenDict(operands), guard, _control(form, rng)
        )
        try:
            if check(instruction, form.isa.name) is form:
                return instruction
        except PlanError:
            continue
    raise AssertionError(f"found no legal operands for {form}")


def random_operand(slot, rng):
    if slot.default is not None and rng.random() < 0.25:
        return slot.default
    for _ in range(_TRIES):
        try:
            operand = slot.decode(_edgy_word(rng) & slot.mask)
            slot.encode(operand)
        except PlanError:
            continue
        return operand
    raise AssertionError(f"found no legal operand for {slot}")


def _edgy_word(rng):
    """Each byte is often all zeros or all ones, which makes RZ, URZ, small numbers, infinities and NaNs."""
    return int.from_bytes(bytes(rng.choice((0, 0, 0xFF, *rng.randbytes(4))) for _ in range(16)), "little")


def _control(form, rng):
    yields = rng.random() < 0.3
    boards = (None, *range(6))
    return Control(
        stall=rng.randint(0, 15) if yields else rng.randint(1, MAX_STALL_WITHOUT_YIELD),
        yields=yields,
        write=rng.choice(boards) if "W" in form.scoreboards else None,
        read=rng.choice(boards) if "R" in form.scoreboards else None,
        wait=rng.getrandbits(6),
    )
