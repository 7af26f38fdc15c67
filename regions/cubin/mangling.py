"""What an Itanium-mangled symbol tells: the name in the source, and the types of the parameters.

The C++ runtime that numpy itself links to does the demangling. This module reads the text that it prints.
"""

from __future__ import annotations

import ctypes
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from wholeprog.dtypes import BY_CXX_NAME, NUMBER_TYPES, DType
from wholeprog.regions.kernel import Parameter

_VECTORS = {row.vector.format(n): (row, n) for row in NUMBER_TYPES if row.vector for n in (1, 2, 3, 4)}
_COMPLEX = re.compile(r"(?:cuda|std|thrust|c10)::(?:\w+::)*complex<(.+)>")
# Device code follows the host's ABI, and on Arm and POWER plain `char` is unsigned.
_PLAIN_CHAR: DType = np.dtype("uint8" if platform.machine() in ("aarch64", "ppc64le") else "int8")
_POINTER_BYTES = 8
_QUALIFIERS = re.compile(r"\s*\b(?:const|volatile|restrict|__restrict)\b")
# The demangler writes qualifiers after what they qualify: `float const* restrict`, `int const (*)`.
_POINTS_TO_CONST = re.compile(r"\bconst( volatile)? ?(\*|\(\*\))( (const|restrict|__restrict))*$")
_EXTENTS = re.compile(r"\s*\[\d*\]")
# Scopes that the compiler invents for names with internal linkage.
_HIDDEN_SCOPES = re.compile(r"\b_INTERNAL_\w+::|\(anonymous namespace\)::|\[abi:\w+\]")
_OPENERS, _CLOSERS = "<([{", ">)]}"


@dataclass(frozen=True)
class Signature:
    """A function's qualified name with its template arguments, and its parameters' types as C++ text."""

    name: str
    types: tuple[str, ...] | None = None


@lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    """The symbol as C++ text, or the symbol itself if it is not mangled or is too long for the runtime."""
    if not symbol.startswith("_Z"):
        return symbol
    demangler, free = _cxx_runtime()
    status = ctypes.c_int()
    text = demangler(symbol.encode(errors="replace"), None, None, ctypes.byref(status))
    if not text:
        return symbol
    try:
        return _HIDDEN_SCOPES.sub("", ctypes.string_at(text).decode(errors="replace"))
    finally:
        free(text)


@cache
def _cxx_runtime() -> tuple[Any, Any]:
    library = ctypes.CDLL("libstdc++.so.6")
    demangler, free = library["__cxa_demangle"], library["free"]
    demangler.restype = ctypes.c_void_p
    free.argtypes, free.restype = [ctypes.c_void_p], None
    return demangler, free


def signature_of(symbol: str) -> Signature:
    name, listed = split_call(demangle(symbol))
    return Signature(name.removeprefix("void "), None if listed is None else tuple(split_list(listed)))


def plain_name(name: str) -> str:
    """A name without its namespaces and template arguments."""
    return "".join(character for _, character in _outermost(name)).rpartition("::")[2].removesuffix("<")


def split_call(text: str) -> tuple[str, str | None]:
    """What stands before the parentheses that end `text`, and what stands in them."""
    openings = [at for at, character in _outermost(text) if character == "("]
    if not openings or not text.endswith(")"):
        return text, None
    return text[: openings[-1]], text[openings[-1] + 1 : -1]


def split_list(text: str) -> list[str]:
    """The items between the commas that no bracket encloses. An empty template pack leaves an empty one."""
    commas = [at for at, character in _outermost(text) if character == ","]
    items = (text[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, None], strict=True))
    return [item for item in items if item]


def _outermost(text: str) -> Iterator[tuple[int, str]]:
    """The characters outside all brackets, with the opening brackets themselves."""
    enclosing: list[str] = []
    for at, character in enumerate(text):
        if not enclosing:
            yield at, character
        if character in "<>" and enclosing and enclosing[-1] != "<":
            continue  # inside parentheses these may be operators
        if character in _OPENERS:
            enclosing.append(character)
        elif character in _CLOSERS and enclosing:
            enclosing.pop()


def element_dtype(text: str) -> DType | None:
    """The dtype of a C++ number type, or of the elements of an array of one."""
    name = _EXTENTS.sub("", _QUALIFIERS.sub("", text)).strip()
    if name == "char":
        return _PLAIN_CHAR
    return BY_CXX_NAME[name].dtype if name in BY_CXX_NAME else None


def vector_dtype(text: str) -> DType | None:
    """For one of CUDA's vectors or a complex number, an array dtype: `float4` gives ("float32", (4,))."""
    name = _EXTENTS.sub("", _QUALIFIERS.sub("", text)).strip()
    if complex_number := _COMPLEX.fullmatch(name):
        part = element_dtype(complex_number[1])
        return None if part is None else np.dtype((part, 2))
    # `long4` is `longlong4` under another name, and `double4_32a` differs from `double4` only in alignment.
    name = re.sub(r"^(u?long)(?=\d)", r"\1long", re.sub(r"_(16|32)a$", "", name))
    row, lanes = _VECTORS.get(name, (None, 0))
    return None if row is None else np.dtype((row.dtype, lanes))


def with_types(parameters: tuple[Parameter, ...], types: tuple[str, ...] | None) -> tuple[Parameter, ...]:
    """The parameters with what their C++ types tell. Types that contradict the cubin tell nothing."""
    if types is None or len(types) != len(parameters):
        return parameters
    return tuple(_with_type(parameter, text) for parameter, text in zip(parameters, types, strict=True))


def _with_type(parameter: Parameter, qualified: str) -> Parameter:
    text = _EXTENTS.sub("", _QUALIFIERS.sub("", qualified))
    if text.endswith(("*", "&", "(*)")) and parameter.size == _POINTER_BYTES:
        pointee = text.removesuffix("(*)").removesuffix("*")
        const = bool(_POINTS_TO_CONST.search(_EXTENTS.sub("", qualified)))
        return replace(
            parameter, pointer=True, dtype=element_dtype(pointee), vector=vector_dtype(pointee), const=const
        )
    dtype, vector = element_dtype(text), vector_dtype(text)
    if dtype is not None and dtype.itemsize == parameter.size:
        return replace(parameter, pointer=False, dtype=dtype)
    if vector is not None and vector.itemsize == parameter.size:
        return replace(parameter, pointer=False, vector=vector)
    # `Traits<T>::type` and `decltype(...)` stay unresolved in a template's symbol, and may be pointers.
    may_be_pointer = parameter.size == _POINTER_BYTES and ("::" in text or "(" in text)
    return parameter if may_be_pointer else replace(parameter, pointer=False)
