"""Which buffers a submission may touch, from the image's effects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.image.description import LABEL_BYTES, Description
from wholeprog.image.effects import Effects
from wholeprog.image.recipe import expand
from wholeprog.image.sites import Offsets, distinct
from wholeprog.image.symbols import Anchor, Role
from wholeprog.plan.effects import Use
from wholeprog.plan.parameters import WORD_BYTES
from wholeprog.regions.kernel import Parameter
from wholeprog.runtime.channel import Uses
from wholeprog.runtime.memory import Allocation

_MOST_BATCHES = 256  # a selection of more is taken to touch all that the image's launches do


class MemoryUses:
    """The memory that a loaded image's launches touch. `anchors` and `allocations` change with bindings."""

    def __init__(
        self, description: Description, anchors: Sequence[int], allocations: Mapping[int, Allocation]
    ) -> None:
        self._description, self._anchors, self._allocations = description, anchors, allocations

    def of_batches(self, numbers: Offsets) -> Uses:
        """None if they may touch any memory: they hold a raw address, or the file is too old to say."""
        description, effects = self._description, self._effects_of(numbers)
        if not description.effects or any(each.anything for each in effects):
            return None
        # Only graph dispatch and promises oblige a launch to declare the stored pointers that it follows.
        declared = description.dispatch == "graph" or all(each.promised for each in effects)
        if not declared and self._may_follow_pointers:
            return frozenset(self._allocations.values())
        storages = {access.storage for each in effects for access in each.accesses}
        return frozenset(self._allocations[Anchor.FIRST_STORAGE + storage] for storage in storages)

    def _effects_of(self, numbers: Offsets) -> Sequence[Effects]:
        description = self._description
        if not description.effects or len(numbers) > min(_MOST_BATCHES, description.batch_count - 1):
            return description.effects
        found: set[int] = set()
        for batch, shift in map(description.batch_at, numbers.tolist()):
            for ordinals in batch.references:
                window = np.empty(len(ordinals), np.uint32)
                expand(
                    description.effect_recipe, window.view(np.uint8), (ordinals.start + shift) * LABEL_BYTES
                )
                found.update(distinct(window).tolist())
        return [description.effects[number] for number in found]

    @cached_property
    def _may_follow_pointers(self) -> bool:
        """Whether any kernel can read a pointer from memory, where another launch may have left it."""
        description = self._description
        return any(
            _may_reach_pointers(parameter)
            for kernel in description.kernels
            for parameter in kernel.parameters
        ) or any(
            storage.role == Role.MODULE and storage.bank is None and not storage.host_reads
            for storage in description.storages
        )

    @cached_property
    def _use_of_storages(self) -> dict[int, Use]:
        uses: dict[int, Use] = {}
        for effects in self._description.effects:
            for access in effects.accesses:
                uses[access.storage] = uses.get(access.storage, access.use) | access.use
        return uses

    def check_aliases(self) -> None:
        """Graph dispatch orders launches by buffers' names, so two names may share only what is read."""
        if self._description.dispatch != "graph":
            return
        sharing: dict[Allocation, list[int]] = defaultdict(list)
        for storage in self._use_of_storages:
            sharing[self._allocations[Anchor.FIRST_STORAGE + storage]].append(storage)
        for storages in sharing.values():
            if len(storages) > 1:
                self._check_disjoint(storages)

    def _check_disjoint(self, numbers: Iterable[int]) -> None:
        storages, addresses = self._description.storages, self._anchors[Anchor.FIRST_STORAGE :]
        reaching: list[int] = []  # those that reach the address at hand
        for number in sorted((each for each in numbers if storages[each].size), key=addresses.__getitem__):
            reaching = [
                each for each in reaching if addresses[each] + storages[each].size > addresses[number]
            ]
            for other in reaching:
                if Use.WRITES in self._use_of_storages[number] | self._use_of_storages[other]:
                    raise PlanError(
                        f"buffers {storages[other].name!r} and {storages[number].name!r} are bound to the "
                        'same memory, and one of them is written; dispatch="graph" ordered the launches as '
                        'if they were apart. Use one buffer for both in the plan, or dispatch="v1"'
                    )
            reaching.append(number)


def _may_reach_pointers(parameter: Parameter) -> bool:
    if parameter.size < WORD_BYTES or (parameter.pointer is False and parameter.dtype is not None):
        return False
    element = parameter.dtype if parameter.vector is None else parameter.vector.base
    return element is None or (element.itemsize >= WORD_BYTES and not is_float(element))
