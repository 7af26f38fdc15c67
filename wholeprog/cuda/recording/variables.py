"""Copies to and from a module's variables, which `wp.copy` cannot name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wholeprog.dsl.module import compile
from wholeprog.encoding.targets import Target
from wholeprog.regions.cubin.data import ADDRESS_BANK
from wholeprog.regions.kernel import KernelImage, Relocation, Section

THREADS = 256
# The planner takes a constant bank to be constant. A raw address tells it that a launch may touch anything.
ANYWHERE = np.uint64(1)

# The code finds `section` through the one word of its bank 4. The `asm` hides from it how small that is.
_SOURCE = """
__device__ char section[16];
extern "C" __global__ void copy_variable(
    char* buffer, unsigned offset, unsigned size, bool to_variable, void* anywhere
) {
    char* variable = section;
    asm("" : "+l"(variable));
    variable += offset;
    for (size_t i = threadIdx.x; i < size; i += blockDim.x)
        if (to_variable) variable[i] = buffer[i];
        else buffer[i] = variable[i];
}
"""


def copying_kernel(section: Section, module: Sequence[Section], target: Target) -> KernelImage:
    """The kernel above, with `section` in place of its own. That may point into the rest of its `module`."""
    image = compile(_SOURCE)["copy_variable"].image(target)
    (addresses,) = (each for each in image.sections if each.bank == ADDRESS_BANK)
    redirected = replace(addresses, relocations=(Relocation(0, section.name),))
    shared = [each for each in module if each.bank is None or each is section]
    return replace(image, sections=(redirected, *shared))
