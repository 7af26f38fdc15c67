"""The verifier's checks of the order in which a batch's bytes run its launches."""

from __future__ import annotations

from collections.abc import Iterator

from wholeprog.encoding.targets import MAX_CHAIN
from wholeprog.image.batch_order import GATE_KERNELS, RESIZE_KERNEL, BatchOrder
from wholeprog.image.stages import Turn

_Found = tuple[str, str]  # which rule is broken, and a message
_GUARDS = (Turn.GUARD, Turn.FRESH_GUARD)


def order_problems(order: BatchOrder) -> Iterator[_Found]:
    """For a batch that launches what the image lists for it."""
    yield from _stage_problems(order)
    if any(kernel.name.startswith((GATE_KERNELS, RESIZE_KERNEL)) for kernel in order.description.kernels):
        yield from _patch_problems(order)
    if order.description.dispatch == "graph" or any(len(stage.chains) > 1 for stage in order.stages):
        yield from _conflicts(order)


def _stage_problems(order: BatchOrder) -> Iterator[_Found]:
    for stage in order.stages:
        if not stage.waited:
            yield "end", "it ends with no wait for its launches"
        if Turn.REPLAY in stage.turns:
            yield (
                "replay",
                f"{order.name(stage.chains[0][0])} may still be running when the next pass sends it",
            )
        if len(stage.chains) > 1 and len(set(stage.ordinals())) < sum(map(len, stage.chains)):
            yield "twice", "it sends one QMD twice with no wait between"
        if order.description.dispatch == "graph" and len(chain := max(stage.chains, key=len)) > MAX_CHAIN:
            yield (
                "chain",
                f"the chain from {order.name(chain[0])} has {len(chain):,} launches; "
                f"the limit is {MAX_CHAIN}",
            )


def _conflicts(order: BatchOrder) -> Iterator[_Found]:
    for each in order.dependencies():
        if not order.slots[each.later].follows(order.slots[each.earlier]) and not order.is_concurrent(each):
            earlier, later = (order.name(order.written[at]) for at in (each.earlier, each.later))
            yield "conflict", f"{later} must follow {earlier} on {order.subject(each)}, and nothing makes it"
            return


def _patch_problems(order: BatchOrder) -> Iterator[_Found]:
    """What a kernel writes into the tables is seen only after a wait, an invalidation and a host wait."""
    gates: list[int] = []  # those whose guards have not been read yet
    unseen: set[int] = set()
    for stage in order.stages:
        for ordinal in stage.ordinals():
            if ordinal - 1 in unseen and order.kernel_name(ordinal - 1) == RESIZE_KERNEL:
                yield "patch", f"{order.name(ordinal)} is sent before the GPU is sure to see its new grid"
            if (name := order.kernel_name(ordinal)).startswith((GATE_KERNELS, RESIZE_KERNEL)):
                unseen.add(ordinal)
                gates += [ordinal] * name.startswith(GATE_KERNELS)
        dropped = False
        for turn in (*(turn for turn in stage.turns if turn in _GUARDS), *stage.after):
            dropped |= turn is Turn.QMDS_DROPPED
            if turn is Turn.HOST_WAIT and dropped:
                unseen.clear()
            if turn in _GUARDS and gates:
                if unseen.intersection(gates) or turn is not Turn.FRESH_GUARD:
                    yield (
                        "guard",
                        f"the guard that {order.name(gates[0])} writes may be fetched before it is written",
                    )
                gates.clear()
