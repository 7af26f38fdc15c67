"""How directives spell their arguments: words, quoted strings, numbers and types."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from wholeprog.dtypes import BY_NAME, DType, checked_dtype
from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import KernelImage, Parameter, Section
from wholeprog.regions.typed.addresses import TABLE_BANK
from wholeprog.regions.typed.program import Program

FORMAT_VERSION = 1
POINTER_BYTES = 8
NO_NAME = "_"
CONST = "const "

# The directives that state a kernel's resources, each with its field of `Program`.
COUNT_DIRECTIVES = ("registers", "barriers", "shared", "stack", "max_threads")
SHAPE_DIRECTIVES = {"block": "required_block", "cluster": "cluster"}

# The sections that a file can define, with their banks. Bank 2 is a kernel's own.
KERNEL_SECTION = ".nv.constant2"
SECTION_BANKS = {
    KERNEL_SECTION: 2,
    ".nv.constant3": 3,
    ".nv.constant4": 4,
    ".nv.global.init": None,
    ".nv.global": None,
}

_WORD = re.compile(r'(?:(\w+)\s*=\s*)?("(?:[^"\\]|\\.)*"|[^\s,"=]+)|[\s,]+')
_BARE = re.compile(r"[\w.$]+", re.ASCII)
_VECTOR = re.compile(r"(\w+)x([1-4])")
_OPAQUE = re.compile(r"(bytes|struct)(\d{1,5})")


def module_sections(kernels: Sequence[Program | KernelImage]) -> tuple[Target, list[Section]]:
    """The one target of some kernels that go into one file, and the sections that they share."""
    targets = {kernel.target.name: kernel.target for kernel in kernels}
    if len(targets) != 1:
        raise PlanError(
            f"a file holds kernels for one target, and these are for {', '.join(targets) or 'none'}"
        )
    for symbol, uses in Counter(kernel.symbol or kernel.name for kernel in kernels).items():
        if uses > 1:
            raise PlanError(f"{uses} of the kernels are named {symbol!r}")
    shared: dict[str, Section] = {}
    for section in (each for kernel in kernels for each in kernel.sections if each.bank != TABLE_BANK):
        if shared.setdefault(section.name, section) is not section:
            raise PlanError(f"the kernels come from different modules: each has a {section.name} of its own")
    return kernels[0].target, list(shared.values())


@dataclass
class DirectiveArguments:
    """What follows a directive: words in order, and `key=value` options. Commas count as spaces."""

    words: list[str]
    options: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> DirectiveArguments:
        arguments, position, text = cls([], {}), 0, text.strip().removesuffix(";")
        while position < len(text):
            match = _WORD.match(text, position)
            if match is None:
                raise PlanError(f"cannot read {text[position:]!r}")
            key, word = match.groups()
            if key in arguments.options:
                raise PlanError(f"{key}= is given twice")
            if key:
                arguments.options[key] = _unquoted(word)
            elif word:
                arguments.words.append(_unquoted(word))
            position = match.end()
        return arguments

    def expect(
        self, usage: str, least: int, most: int | None = None, options: tuple[str, ...] = ()
    ) -> list[str]:
        if not least <= len(self.words) <= (least if most is None else most) or self.options.keys() - options:
            raise PlanError(f"write it as `{usage}`")
        return self.words

    def single(self, usage: str) -> str:
        return self.expect(usage, 1)[0]


def _unquoted(word: str) -> str:
    try:
        return str(json.loads(word)) if word.startswith('"') else word
    except ValueError:
        raise PlanError(f"{word} is not a string as JSON spells them") from None


def quoted(text: str) -> str:
    """Bare if it can be. Otherwise nothing in it may look like the start of a comment."""
    if _BARE.fullmatch(text):
        return text
    return re.sub(r"(?<=/)[/*]|[#;]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text))


def number(word: str, least: int = 0, most: int = 2**40) -> int:
    if not re.fullmatch(r"[-+]?(0[xX][0-9a-fA-F]{1,32}|[0-9]{1,32})", word):
        raise PlanError(f"{word!r} is not a decimal or hexadecimal whole number")
    value = int(word, 16 if "x" in word.lower() else 10)
    if not least <= value <= most:
        raise PlanError(f"{word} is not from {least:,} to {most:,}")
    return value


def read_dtype(word: str) -> DType:
    with suppress(PlanError):
        if (dtype := checked_dtype(word, "a value")).name == word:
            return dtype
    raise PlanError(f"{word!r} is not a type; the types are {', '.join(BY_NAME)}")


def dtype_text(dtype: DType | None) -> str | None:
    """None for a struct, which the format has no name for."""
    return None if dtype is None or dtype.names is not None else dtype.name


def read_parameter(name: str, type_: str, offset: int) -> Parameter:
    """`type_` is as `parameter_type` spells it."""
    known_name = None if name == NO_NAME else name
    if opaque := _OPAQUE.fullmatch(type_):
        return Parameter(
            offset, number(opaque[2], 1), known_name, pointer=False if opaque[1] == "struct" else None
        )
    pointer = type_.endswith("*")
    const = pointer and type_.startswith(CONST)
    element = type_.removeprefix(CONST * const).removesuffix("*")
    if pointer and element == "void":
        return Parameter(offset, POINTER_BYTES, known_name, pointer=True, const=const)
    lanes = _VECTOR.fullmatch(element)
    whole = np.dtype((read_dtype(lanes[1]), int(lanes[2]))) if lanes else read_dtype(element)
    dtype, vector = (None, whole) if lanes else (whole, None)
    return Parameter(
        offset, POINTER_BYTES if pointer else whole.itemsize, known_name, dtype, pointer, vector, const
    )


def parameter_type(parameter: Parameter) -> str:
    """Such as `int32`, `const float32*`, `float16x2` for a vector, or `struct24`."""
    vector = parameter.vector
    named = dtype_text(parameter.dtype) if vector is None else f"{vector.base.name}x{vector.shape[0]}"
    if parameter.pointer:
        return f"{CONST * parameter.const}{named or 'void'}*"
    return named or f"{'bytes' if parameter.pointer is None else 'struct'}{parameter.size}"
