"""Compiles routines for the host, through the disk cache, and loads them into this process.

A routine's IR is its cache key, so nothing can go stale. Loaded code stays until the process ends.
"""

from __future__ import annotations

import ctypes
import io
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from wholeprog.cache import cache_key, cached
from wholeprog.errors import DeviceError
from wholeprog.simulator.jit.native.functions import FunctionText, Routine
from wholeprog.simulator.jit.native.types import U32

_REVISION = "2"  # of what `Compiler.compile` does to the IR


class Compiler:
    """IR to object files, for the host unless another machine is named."""

    def __init__(self, triple: str = "", cpu: str = "", features: str = "") -> None:
        import llvmlite.binding as llvm

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        if not triple:
            triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
            features = llvm.get_host_cpu_features().flatten()
        self.llvm = llvm
        self.identity = cache_key(_REVISION, str(llvm.llvm_version_info), triple, cpu, features)
        self._target = llvm.Target.from_triple(triple)
        self._options = {"cpu": cpu, "features": features, "opt": 1, "jit": True}
        self.machine = self.new_machine()

    def new_machine(self) -> Any:
        return self._target.create_target_machine(**self._options)

    def compile(self, text: str) -> bytes:
        llvm = self.llvm
        # A context of its own, or LLVM would keep every type and constant for ever.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
            module.verify()
            builder = llvm.create_pass_builder(
                self.machine, llvm.create_pipeline_tuning_options(speed_level=1)
            )
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
            code = bytes(self.machine.emit_object(module))
            if not may_be_miscompiled(code):
                return code
            with llvm.parse_assembly(
                str(module).replace("{ nounwind", "{ nounwind noinline optnone"), context
            ) as plain:
                return bytes(self.machine.emit_object(plain))


def may_be_miscompiled(code: bytes) -> bool:
    """Whether it has AVX-512's vpternlog with both a mask and a memory operand.

    LLVM 22.1 and earlier can give that the wrong truth table, unless the function is marked `optnone`, which
    keeps loads apart: https://github.com/llvm/llvm-project/issues/157929
    """
    evex_with_opcode = re.finditer(rb"\x62(?=(.).(.)\x25(.))", code, re.DOTALL)
    return any(
        opcode_map & 7 == 3 and mask & 7 and operands < 0xC0
        for opcode_map, mask, operands in (b"".join(match.groups()) for match in evex_with_opcode)
    )


class NativeLinker:
    def __init__(self) -> None:
        self.compiler = Compiler()
        self._llvm = self.compiler.llvm
        self._engine = self._llvm.create_mcjit_compiler(
            self._llvm.parse_assembly(""), self.compiler.new_machine()
        )
        self._loaded: set[str] = set()
        self._lock = threading.RLock()

    def link(self, functions: Sequence[Routine | FunctionText]) -> list[int]:
        """The address of each. Functions that are linked in one call lie side by side."""
        with self._lock:
            try:
                for function in functions:
                    self._load(function)
            finally:
                self._engine.finalize_object()
            return [self._engine.get_function_address(function.name) for function in functions]

    def _load(self, function: Routine | FunctionText) -> None:
        if function.name in self._loaded:
            return
        source = function.source() if isinstance(function, Routine) else function
        for callee in source.callees:
            self._load(callee)
        code = cached("native", cache_key(self.compiler.identity, source.text), lambda: self._compile(source))
        self._engine.add_object_file(self._llvm.ObjectFileRef.from_data(code))
        self._loaded.add(function.name)

    def _compile(self, source: FunctionText) -> bytes:
        code = self.compiler.compile(source.text)
        # LLVM would end the process over a missing symbol.
        for symbol in undefined_symbols(code) - {callee.name for callee in source.callees}:
            if not self._llvm.address_of_symbol(symbol):
                raise DeviceError(f"the software device needs {symbol} on this CPU, and the process has none")
        return code


def undefined_symbols(code: bytes) -> set[str]:
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    table = ELFFile(io.BytesIO(code)).get_section_by_name(".symtab")
    assert isinstance(table, SymbolTableSection)
    return {
        symbol.name for symbol in table.iter_symbols() if symbol["st_shndx"] == "SHN_UNDEF" and symbol.name
    }


@cache
def entry_point(routine: Routine) -> Callable[..., int]:
    """A routine that takes pointers, U64s and U32s, for Python to call. Other threads run meanwhile."""
    parameters = [ctypes.c_uint32 if each == U32 else ctypes.c_void_p for each in routine.parameters]
    (address,) = linker().link([routine])
    return ctypes.CFUNCTYPE(ctypes.c_uint32 if routine.result else None, *parameters)(address)


@cache
def linker() -> NativeLinker:
    return NativeLinker()
