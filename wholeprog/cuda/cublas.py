"""cuBLAS as far as its handles, for programs whose common header sets it up and which never compute with it.

A program that names any other function of cuBLAS is refused before it starts, so a handle promises nothing.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from wholeprog.cuda.abi import RUNTIME_MAJOR
from wholeprog.cuda.library import shared_library

_HEADER = Path(__file__).with_suffix(".h").read_text()

HEADERS = {"cublas_v2.h": _HEADER, "cublasLt.h": "#include <cublas_v2.h>\n"}
LIBRARIES = tuple(f"lib{name}.so.{RUNTIME_MAJOR}" for name in ("cublas", "cublasLt"))
SERVED = frozenset(re.findall(r"(?m)^cublasStatus_t (\w+)\(", _HEADER))


def functions_called(elf: ELFFile) -> set[str]:
    """The functions of cuBLAS that an executable or an object file leaves for the linker to find."""
    table: Any = elf.get_section_by_name(".dynsym") or elf.get_section_by_name(".symtab")
    # Reading thousands of symbols is slow, and few programs have any of these.
    if not table or b"cublas" not in table.stringtable.data():
        return set()
    undefined = (each.name for each in table.iter_symbols() if each["st_shndx"] == "SHN_UNDEF")
    return {name for name in undefined if re.match("cublas[A-Z]", name)}


def install(folder: Path) -> tuple[Path, ...]:
    """Each library is built apart, because a program asks for its symbols under the library's own name."""
    source = _HEADER + Path(__file__).with_suffix(".cpp").read_text()
    for name in LIBRARIES:
        (folder / name).write_bytes(shared_library(name, source))
    return tuple(folder / name for name in LIBRARIES)
