"""A typed program, and its code for each target."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from wholeprog.encoding.sass import decode_all
from wholeprog.encoding.sass.flow import control_flow
from wholeprog.encoding.sass.isa import can_lower
from wholeprog.encoding.targets import Target, find_target
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.lowering.passes import lowered
from wholeprog.regions.lowering.refusals import Refusal
from wholeprog.regions.timing.hazards import Hazard, check_hazards
from wholeprog.regions.typed.code import TypedCode

SLOT_BYTES = 8  # argument N of a hand-written kernel is this far after argument N - 1


class Program(TypedCode):
    """An immutable kernel. `Builder`, `read_sass` and `from_image` make one, and `image` gives its code."""

    def image(self, target: str | Target) -> KernelImage:
        """Code for a target: scheduled, checked and if need be lowered. The same object each time."""
        target = find_target(target)
        if target.name not in self._images:
            if self.target.sm in target.runs:
                image = replace(self.checked().encoded(), target=target)
            elif can_lower(self.target, target):
                image = self._lowered(target)
            else:
                raise PlanError(
                    f"kernel {self.name!r} is written for {self.target}, which {target} does not run"
                )
            self._images.setdefault(target.name, image)
        return self._images[target.name]

    @cached_property
    def _images(self) -> dict[str, KernelImage]:
        return {}

    def _lowered(self, target: Target) -> KernelImage:
        found = lowered(self.checked().labelled(), target)
        if isinstance(found, Refusal):
            raise PlanError(str(found))
        return found.program.image(target)


def find_hazards(code: bytes | KernelImage, target: str | Target | None = None) -> list[Hazard]:
    """The hazards of a kernel image, or of raw code for `target`. Only an image tells where a BRX may go."""
    if isinstance(code, KernelImage):
        return Program.from_image(code).hazards()
    if target is None:
        raise PlanError("raw code needs a target")
    instructions = decode_all(bytes(code), target)
    return check_hazards(instructions, control_flow(instructions), find_target(target))
