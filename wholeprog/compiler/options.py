"""Compiler options, as people give them to nvcc."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from wholeprog.encoding.targets import TARGETS, Target
from wholeprog.errors import PlanError
from wholeprog.files import user_path

# The options whose value may stand in the next word, each under its short name.
_WITH_VALUE = {
    "-arch": "-arch",
    "--gpu-architecture": "-arch",
    "-I": "-I",
    "-isystem": "-I",
    "--include-path": "-I",
    "-include": "-include",
    "--pre-include": "-include",
    "-D": "-D",
    "--define-macro": "-D",
    "-U": "-U",
    "--undefine-macro": "-U",
    "-Xptxas": "-Xptxas",
    "--ptxas-options": "-Xptxas",
}
# nvcc's options that ask for what NVRTC does anyway. Its -O is for host code.
_IMPLIED = re.compile(r"-O[0-3]|--?(cubin|expt-relaxed-constexpr|(expt-)?extended-lambda)")
_NO_EXECUTABLE = re.compile(r"-dc|-dlto|--device-c|--dlink-time-opt|(-rdc|--relocatable-device-code)=true")
_ARCHITECTURE = re.compile(r"(?:sm|compute)_(\d+)([af]?)")


@dataclass
class Options:
    """The options that loading has to understand, and the rest.

    Attributes:
        suffixes: for an SM number, the "a" or "f" of an -arch option. Its target is also tried first.
        passed: what goes to the compiler as it is.
        sets_aside_quietly: whether host code that does not compile may go without a warning.
    """

    suffixes: dict[int, str] = field(default_factory=dict)
    include_folders: list[Path] = field(default_factory=list)
    preincludes: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    sets_aside_quietly: bool = False

    def architecture(self, target: Target) -> str:
        """A family, such as sm_120f, covers each target that runs its code."""
        in_family = any(self.suffixes.get(sm) == "f" for sm in target.runs)
        return f"-arch=sm_{target.sm}{self.suffixes.get(target.sm) or 'f' * in_family}"

    def named_targets(self) -> list[Target]:
        return [target for target in TARGETS.values() if target.sm in self.suffixes]


def strings(values: str | Iterable[str] | None, what: str) -> list[str]:
    if values is None:
        return []
    listed = [values] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    for value in listed:
        if not isinstance(value, str) or "\0" in value:
            raise PlanError(f"{what} must be a list of strings; it has {value!r}")
    return listed


def parse_options(given: str | Iterable[str] | None) -> Options:
    """Options from a list of words, or from one string that is split as a shell would."""
    try:
        words = iter(strings(shlex.split(given) if isinstance(given, str) else given, "options"))
    except ValueError as error:
        raise PlanError(f"cannot split the options {given!r}: {error}") from error
    options = Options()
    for word in words:
        name, _, value = ("-I", "", word[2:].lstrip(" =")) if word.startswith("-I") else word.partition("=")
        if _NO_EXECUTABLE.fullmatch(word):
            raise PlanError(
                f"the option {word} makes relocatable device code, and a module is compiled whole"
            )
        if name in _WITH_VALUE:
            _add(options, _WITH_VALUE[name], value or next(words, ""))
        elif word == "--set-aside-host-code":
            options.sets_aside_quietly = True
        elif not _IMPLIED.fullmatch(word):
            options.passed.append(word)
    return options


def _add(options: Options, name: str, value: str) -> None:
    if not value:
        raise PlanError(f"the option {name} needs a value")
    if name == "-arch":
        if not (architecture := _ARCHITECTURE.fullmatch(value)):
            raise PlanError(f"the option -arch={value} names no architecture, as sm_86 or sm_121a would")
        options.suffixes[int(architecture[1])] = architecture[2]
    elif name == "-I":
        options.include_folders.append(user_path(value).absolute())
    elif name == "-include":
        options.preincludes.append(str(user_path(value)))
    elif name in ("-D", "-U"):
        options.passed.append(name + value)
    else:
        options.passed += [f"{name}={each}" for each in value.split(",")]
