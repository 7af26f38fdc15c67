"""The spellings by which a kernel may be asked for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from wholeprog.regions.cubin.mangling import demangle, plain_name, signature_of


class KernelNames:
    """An index of a module's kernels.

    Args:
        kernels: each one's name and symbol, under the key that `find` gives for it.
        aliases: for each name expression, its symbol.
    """

    def __init__(self, kernels: Mapping[str, tuple[str, str]], aliases: Mapping[str, str]) -> None:
        expressions = defaultdict(set)
        for expression, symbol in aliases.items():
            expressions[demangle(symbol)].add(_canonical(expression))
        self._readings: list[dict[str, list[str]]] = [{}, {}, {}, {}]  # from the most exact to the least
        for key, (name, symbol) in kernels.items():
            whole = _canonical(name)
            unqualified = (whole[scope.end() :] for scope in re.finditer("::", whole))
            spellings = (
                expressions[demangle(symbol)],
                {whole, _canonical(with_parameters(name, symbol))},
                {re.split("[<#]", whole)[0], whole.partition("#")[0]},
                {plain_name(name), *unqualified},
            )
            for reading, found in zip(self._readings, spellings, strict=True):
                for spelling in found:
                    reading.setdefault(spelling, []).append(key)

    def find(self, name: str) -> list[str]:
        """The kernels that the most exact reading of `name` fits."""
        wanted = _canonical(name)
        return next((reading[wanted] for reading in self._readings if wanted in reading), [])


def with_parameters(name: str, symbol: str) -> str:
    """A name that tells an overload from the others."""
    types = signature_of(symbol).types
    return symbol if types is None else f"{name}({', '.join(types)})"


def _canonical(name: str) -> str:
    """One spelling for `&::scale<const float *, 4u>` and `scale<float const*, 4>`."""
    name = re.sub(r"\bunsigned\b(?!\s+(?:int|char|short|long))", "unsigned int", name)
    name = re.sub(r"\bconst\s+([\w: ]+?)\s*\*", r"\1 const*", name)
    name = re.sub(r"\b(\d+)[uUlL]+\b", r"\1", name)
    return re.sub(r"\s+", "", name).removeprefix("&").removeprefix("::")
