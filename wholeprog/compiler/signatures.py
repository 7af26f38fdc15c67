"""The types and names that a cubin lacks, from the source that it was built from."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from wholeprog.compiler.declarations import code_tokens, declarations, declared_names, words_of
from wholeprog.compiler.results import Compiled
from wholeprog.compiler.sources import without_comments
from wholeprog.regions.cubin.mangling import signature_of, split_call, split_list
from wholeprog.regions.kernel import Parameter

# The symbol of `__probe<__types<decltype(&name)>::__list>` spells out the types of a kernel's parameters, or
# that of a variable, with typedefs and macros resolved and each enum replaced by its integer type.
_PROBE = """
namespace __wholeprog {
template <class _Tp, bool = __is_enum(_Tp)> struct __plain { typedef _Tp __type; };
template <class _Tp> struct __plain<_Tp, true> { typedef __underlying_type(_Tp) __type; };
template <class _Tp> struct __plain<_Tp*, false> { typedef typename __plain<_Tp>::__type* __type; };
template <class _Tp> struct __plain<const _Tp*, false> {
    typedef const typename __plain<_Tp>::__type* __type;
};
template <class _Tp, size_t _Np> struct __plain<_Tp[_Np], false> : __plain<_Tp> {};
template <class... _Ts> struct __listed { typedef void (*__list)(typename __plain<_Ts>::__type...); };
template <class _Tp> struct __types;
template <class _Tp> struct __types<_Tp*> : __listed<_Tp> {};
template <class... _Ts> struct __types<void (*)(_Ts...)> : __listed<_Ts...> {};
template <class _Tp> __device__ char __probe;
}
"""
_ANY_NAMESPACE = "__wholeprog_any"

_KERNEL_HEADING = re.compile(r"\b__global__\b([^;{}#]*)\{")
_DECLARATOR = re.compile(r"(.*[\s*&>])([A-Za-z_]\w*)\s*(?:\[[^\]]*\]\s*)*", re.DOTALL)
_QUALIFIERS = {
    "const",
    "volatile",
    "struct",
    "class",
    "enum",
    "typename",
    "__restrict__",
    "__grid_constant__",
}
_TYPE_WORDS = {"bool", "char", "short", "int", "long", "float", "double", "signed", "unsigned", "__restrict"}

_PTX_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PTX_NUMBER = re.compile(r"\.([fsu])(8|16|32|64)\b")
_PTX_KINDS = {"f": "float", "s": "int", "u": "uint"}


def ask_for_types(
    symbols: Iterable[str], texts: list[str], check: Callable[[str, list[str]], Compiled]
) -> dict[str, tuple[str, ...]]:
    """The C++ types behind the symbols of kernels and variables, leaving out those that C++ cannot name.

    `check` parses the source with some text after it and with some name expressions.
    """
    untried = {symbol: _expressions_for(symbol) for symbol in symbols}
    while asked := {symbol: expressions[0] for symbol, expressions in untried.items() if expressions}:
        searching = [symbol for symbol, expression in asked.items() if _ANY_NAMESPACE in expression]
        answer = check(_PROBE + (_all_namespaces(texts) if searching else ""), list(asked.values()))
        if answer.succeeded:
            return {symbol: _listed_types(answer.symbols[expression]) for symbol, expression in asked.items()}
        blamed = [symbol for symbol, expression in asked.items() if expression in answer.log]
        for symbol in blamed or searching or asked:
            untried[symbol].pop(0)
    return {}


def _expressions_for(symbol: str) -> list[str]:
    signature = signature_of(symbol)
    pointer_types = [f"decltype(&::{signature.name})"]
    if signature.types is not None:  # it may be overloaded
        pointer_types.append(f"void (*)({', '.join(signature.types)})")
    elif symbol.isidentifier():  # extern "C" hides the namespace
        pointer_types.append(f"decltype(&{_ANY_NAMESPACE}::{symbol})")
    return [f"&__wholeprog::__probe<__wholeprog::__types<{each}>::__list>" for each in pointer_types]


def likely_questions(texts: list[str]) -> tuple[str, list[str]]:
    """The text and the name expressions that `ask_for_types` will probably check with.

    Asked in the compilation itself, they spare nvcc a second reading of all its headers. They are about the
    device variables and plain kernels of the global namespace.
    """
    wanted: list[str] = []
    uses: Counter[str] = Counter()  # A name that is declared twice may be overloaded, and so has no one type.
    for declaration in (each for text in texts for each in declarations(code_tokens(text))):
        words = set(declaration.heading.split() or words_of(declaration.tokens))
        names = [name for name in declared_names(declaration.tokens) if not name.startswith("__")]
        is_variable = {"__device__", "__constant__"} & words and words.isdisjoint({"(", "operator"})
        if not declaration.namespace:
            uses.update(names)
            wanted += names if (is_variable or "__global__" in words) and "template" not in words else []
    unique = [name for name in wanted if uses[name] == 1]
    # `::name` falls back on these where the declaration that was read lies in a false #if.
    fallbacks = "".join(f"extern __unknown {name};\n" for name in unique)
    namespace = f"namespace __wholeprog_absent {{\nstruct __unknown;\n{fallbacks}}}\n"
    return f"{_PROBE}{namespace}using namespace __wholeprog_absent;\n", [
        _expressions_for(n)[0] for n in unique
    ]


def _all_namespaces(texts: list[str]) -> str:
    names = re.findall(r"\bnamespace\s+([\w:]+)\s*\{", without_comments("\n".join(texts)))
    directives = "".join(f"using namespace {name};\n" for name in dict.fromkeys(names))
    return f"namespace {_ANY_NAMESPACE} {{\n{directives}}}\n"


def _listed_types(symbol: str) -> tuple[str, ...]:
    function_type = signature_of(symbol).name.partition("<")[2].removesuffix(">").strip()
    return tuple(split_list(split_call(function_type)[1] or ""))


def parameter_names(texts: list[str]) -> dict[tuple[str, int], tuple[str | None, ...]]:
    """By a kernel's plain name and parameter count, what its definition calls them.

    Names serve only messages, so they are read from the text. Where that is unclear there are none.
    """
    definitions = defaultdict(set)
    for heading in _KERNEL_HEADING.findall(without_comments("\n".join(texts))):
        before, listed = split_call(heading.strip())
        if listed is not None and (name := re.search(r"(\w+)\s*$", before)):
            names = tuple(_declared_name(declaration) for declaration in split_list(listed))
            definitions[name[1], len(names)].add(names)
    return {key: found.pop() for key, found in definitions.items() if len(found) == 1}


def _declared_name(declaration: str) -> str | None:
    declarator = _DECLARATOR.fullmatch(declaration.partition("=")[0])
    if not declarator or declarator[2] in _QUALIFIERS | _TYPE_WORDS:
        return None
    has_type = set(re.findall(r"\w+", declarator[1])) - _QUALIFIERS
    return declarator[2] if has_type and "..." not in declaration else None


def ptx_declarations(text: str) -> dict[str, list[str]]:
    """For each kernel's symbol, the `.param` declarations."""
    return {symbol: split_list(listed) for symbol, listed in _PTX_ENTRY.findall(without_comments(text))}


def with_ptx_declaration(parameter: Parameter, declaration: str) -> Parameter:
    """Add what PTX tells, which is less than C++ does: `.b32` may be anything, and `.u64` a pointer."""
    name = re.findall(r"[\w$%]+", declaration.partition("[")[0])[-1]
    if not re.search(r"_param_\d+$", name):
        parameter = replace(parameter, name=name)
    number = _PTX_NUMBER.search(declaration)
    if parameter.dtype is not None or parameter.pointer:
        return parameter
    if ".ptr" in declaration:
        return replace(parameter, pointer=True)
    if "[" in declaration or number is None:
        return parameter if parameter.size == 8 else replace(parameter, pointer=False)
    may_be_pointer = parameter.pointer is None and number[0] in (".u64", ".s64")
    dtype = np.dtype(_PTX_KINDS[number[1]] + number[2])
    return replace(parameter, dtype=dtype, pointer=None if may_be_pointer else False)
