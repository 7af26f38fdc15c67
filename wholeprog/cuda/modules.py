"""The device code that a program registers, and its variables once it is loaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from wholeprog.compiler.builders import FatbinBuilder, PtxBuilder
from wholeprog.compiler.options import parse_options
from wholeprog.compiler.sources import decode
from wholeprog.cuda.abi import CudaError, Status
from wholeprog.cuda.blocks import BlockKind, MemoryBlock
from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.realize.code import section_size
from wholeprog.regions.cubin.data import ADDRESS_BYTES, MODULE_SECTIONS
from wholeprog.regions.cubin.elf import ELF_MAGIC, read_elf
from wholeprog.regions.cubin.fatbin import FATBIN_MAGIC, read_fatbin
from wholeprog.regions.cubin.reader import read_cubin
from wholeprog.regions.kernel import CODE, KernelImage, Section


@dataclass(eq=False)
class DeviceCode:
    """A fatbin, a cubin or PTX. `managed` has the host's pointer to each __managed__ variable."""

    data: bytes
    managed: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Registered:
    """A kernel or a variable, which the program names by the address of its stand-in on the host."""

    code: DeviceCode
    symbol: str


@dataclass
class Registry:
    """What nvcc's generated code has told us. It outlasts cudaDeviceReset, and a forked child inherits it."""

    modules: dict[int, DeviceCode] = field(default_factory=dict)
    kernels: dict[int, Registered] = field(default_factory=dict)
    variables: dict[int, Registered] = field(default_factory=dict)

    def copy(self) -> Registry:
        return Registry(dict(self.modules), dict(self.kernels), dict(self.variables))


def _built(data: bytes, target: Target) -> tuple[bytes, tuple[int, int]]:
    """The cubin, and the SM numbers of its PTX and of itself. CUB picks its tuning by the first."""
    name, options = "the program", parse_options(None)
    if data.startswith(ELF_MAGIC):
        return data, (target.sm, target.sm)
    if not data.startswith(FATBIN_MAGIC):
        return PtxBuilder(name, decode(data, name), options, None).cubin(target), (target.sm, target.sm)
    cubin, entries = FatbinBuilder(name, data, options, None).cubin(target), read_fatbin(data)
    if ready := [
        each.architecture.sm for each in entries if not each.is_ptx and each.architecture.runs_on(target)
    ]:
        return cubin, (max(ready), max(ready))
    usable = [each.architecture for each in entries if each.is_ptx and each.architecture.compiles_for(target)]
    return cubin, (max(usable).sm, target.sm)


class LoadedModule:
    """Device code's kernels for the device's target, and its sections in memory. Loading waits for first use.

    Args:
        allocate: makes a block of so many bytes, which the host shares if the second argument is true.
    """

    def __init__(
        self, code: DeviceCode, target: Target, allocate: Callable[[int, bool], MemoryBlock]
    ) -> None:
        try:
            data, self.built_for = _built(code.data, target)
            cubin, elf = read_cubin(data, target), read_elf(data)
        except PlanError as error:
            advice = ", or choose another --target" * ("does not run" in str(error))
            raise CudaError(Status.NoKernelImageForDevice, f"{error}{advice}", fatal=True) from None
        self._kernels = {kernel.symbol: kernel for kernel in cubin.kernels}
        self._refused = {kernel.symbol: kernel for kernel in cubin.refused}
        sections = {each.name: each for kernel in cubin.kernels for each in kernel.sections}
        self.blocks: dict[Section, MemoryBlock] = {}
        self.variables: dict[str, tuple[MemoryBlock, int, int]] = {}
        for name in filter(elf.by_name.__contains__, MODULE_SECTIONS):
            stored = elf.by_name[name]
            section = sections.get(name) or Section(name, stored.size, bytes(stored.data))
            if not section.size:
                continue
            symbols = [each for each in elf.symbols if each.is_variable and each.section == stored.number]
            block = allocate(section_size(section), any(each.name in code.managed for each in symbols))
            block.variables = tuple((each.name, each.offset, each.size) for each in section.symbols)
            self.blocks[section] = block
            self.variables.update({each.name: (block, each.value, each.size) for each in symbols})
        for section in self.blocks:
            self._write(section, {each.name: block.address for each, block in self.blocks.items()})
        self._allocate = allocate

    @property
    def symbols(self) -> list[str]:
        return [*self._kernels, *self._refused]

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._kernels or symbol in self._refused

    def kernel(self, symbol: str) -> KernelImage:
        if refused := self._refused.get(symbol):
            reason = f"kernel {refused.name} cannot be launched: {refused.reason}"
            raise CudaError(Status.NotSupported, reason, fatal=True)
        if symbol not in self:
            raise CudaError(
                Status.InvalidDeviceFunction, f"the program has no code for the kernel {symbol}", fatal=True
            )
        return self._kernels[symbol]

    def sections_of(self, kernel: KernelImage, code_address: int) -> dict[Section, MemoryBlock]:
        """The memory of all that a kernel reaches. Its own sections may point into its code."""
        own = [section for section in kernel.sections if section not in self.blocks and section.size]
        self.blocks.update({section: self._allocate(section_size(section), False) for section in own})
        found = {section: self.blocks[section] for section in kernel.sections if section.size}
        for section in own:
            self._write(section, {CODE: code_address} | {s.name: block.address for s, block in found.items()})
        return found

    def _write(self, section: Section, addresses: dict[str, int]) -> None:
        block = self.blocks[section]
        assert block.kind is BlockKind.MODULE
        block.memory.write(0, memoryview(section.contents))
        for each in section.relocations:
            address = addresses.get(each.target, 0) + each.addend
            block.memory.write(each.offset, memoryview(address.to_bytes(ADDRESS_BYTES, "little")))
