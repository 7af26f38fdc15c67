"""The kernels of a lowered module. Each is lowered when its code is first wanted."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.reader import RefusedKernel
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.listing.cubin_writer import write_cubin
from wholeprog.regions.lowering.kernels import lower
from wholeprog.regions.lowering.refusals import Refusal
from wholeprog.regions.typed.program import Program

Source = Program | KernelImage | RefusedKernel


class LoweredKernel:
    def __init__(self, source: Source, target: Target) -> None:
        self.name = source.name
        self.symbol = source.symbol
        self._source = source
        self._target = target

    @cached_property
    def built(self) -> KernelImage | RefusedKernel:
        if isinstance(self._source, RefusedKernel):
            return self._source
        try:
            lowered = lower(self._source, self._target)
            if isinstance(lowered, Refusal):
                return RefusedKernel(self.name, self.symbol, str(lowered))
            return lowered.image(self._target)
        except PlanError as error:
            return RefusedKernel(self.name, self.symbol, str(error))


def lowered_cubin(kernels: Iterable[LoweredKernel]) -> bytes:
    """A cubin of the kernels that are not refused."""
    built = [kernel.built for kernel in kernels]
    images = [each for each in built if isinstance(each, KernelImage)]
    reasons = [each.reason for each in built if isinstance(each, RefusedKernel)]
    if not images:
        raise PlanError(reasons[0] if reasons else "the module has no kernels")
    return write_cubin(images)
