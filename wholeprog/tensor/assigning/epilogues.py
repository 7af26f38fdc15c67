"""Folds what follows a matrix product or a convolution into its launch."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from wholeprog.dtypes import is_float
from wholeprog.kernels.dtypes import HALVES
from wholeprog.kernels.families.epilogue import ACTIVATIONS
from wholeprog.tensor.graph import (
    IN_MEMORY,
    Apply,
    Delegate,
    Node,
    Number,
    Product,
    Read,
    Restride,
    is_copy,
    needed_nodes,
    widens,
)

_NORMALIZATION = ("mean", "variance", "scale", "bias")  # the operands of batch_norm, before its epsilon


def with_epilogues(results: list[Node]) -> list[Node]:
    """The same results. A product takes over only what is its one reader."""
    nodes = needed_nodes(results)
    readers = Counter([*results, *(operand for node in nodes for operand in node.operands)])
    rewritten: dict[Node, Node] = {}
    for node in nodes:
        rebuilt = replace(node, operands=tuple(rewritten[operand] for operand in node.operands))
        shared = [readers[operand] > 1 for operand in node.operands]
        folded = (_folded(rebuilt, place, shared) for place in range(len(shared)) if not shared[place])
        rewritten[node] = next(filter(None, folded), rebuilt)
    return [rewritten[result] for result in results]


def _folded(node: Node, place: int, shared: list[bool]) -> Node | None:
    """The product that is this operand of `node`, with `node` as its epilogue; None if it cannot be."""
    source = node.operands[place]
    product = source.operation
    if is_copy(node) and isinstance(product, Delegate | Product):
        return source  # The call can write straight to where the copy was wanted.
    if not isinstance(node.operation, Apply) or not isinstance(product, Product) or source.dtype in HALVES:
        return None  # A 16-bit epilogue would skip a rounding, so results would depend on what was folded.
    function, others = node.operation.function, node.operands[:place] + node.operands[place + 1 :]
    if function == "copy" and node.dtype == source.operands[0].dtype:
        return replace(source, dtype=node.dtype)
    if product.activation:
        return None
    if function in ACTIVATIONS and is_float(node.dtype):
        return replace(source, operation=replace(product, activation=function))
    if function == "batch_norm" and product.normalizes and not product.epilogue and place == 0:
        *vectors, epsilon = others
        if isinstance(epsilon.operation, Number):
            normalizing = replace(source, operation=replace(product, epsilon=epsilon.operation.value))
            return _extended(
                normalizing,
                {
                    name: _for_each_channel(each, source)
                    for name, each in zip(_NORMALIZATION, vectors, strict=True)
                },
            )
    if function != "add" or "residual" in product.epilogue:
        return None
    if "bias" not in product.epilogue and (bias := _for_each_channel(others[0], source)):
        return _extended(source, {"bias": bias})
    # Any other addend would have to be stored for the product to read it.
    stored = isinstance(others[0].operation, IN_MEMORY) or (
        shared[1 - place] and isinstance(others[0].operation, Apply)
    )
    return _extended(source, {"residual": others[0]}) if stored else None


def _extended(source: Node, operands: dict[str, Node | None]) -> Node | None:
    found = [each for each in operands.values() if each]
    if len(found) < len(operands):
        return None
    assert isinstance(source.operation, Product)
    operation = replace(source.operation, epilogue=(*source.operation.epilogue, *operands))
    return replace(source, operation=operation, operands=(*source.operands, *found))


def _for_each_channel(addend: Node, product: Node) -> Node | None:
    """The vector that `addend` repeats over all but the product's channels, if it is in memory already."""
    assert isinstance(product.operation, Product)
    channels, rows = product.operation.channels, addend.operation
    spread = Restride((channels.outer, channels.length, channels.inner), (0, 1, 0), 0)
    repeats = isinstance(rows, Restride) and rows.merged_axes == spread.merged_axes
    row, offset = (addend.operands[0], rows.offset) if isinstance(rows, Restride) and repeats else (addend, 0)
    if widens(row) and row.operands[0].dtype == product.operands[0].dtype:
        row = row.operands[0]
    if not isinstance(row.operation, Read) or not (repeats or channels.count == 1):
        return None
    return Node(Read(row.operation.view[offset : offset + channels.length]), (), channels.length, row.dtype)
