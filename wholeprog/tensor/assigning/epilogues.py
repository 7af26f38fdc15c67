"""Folds a bias and an activation into the matrix product before them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from wholeprog.dtypes import is_float
from wholeprog.kernels.dtypes import wide
from wholeprog.kernels.families.epilogue import ACTIVATIONS
from wholeprog.tensor.graph import Apply, Call, Node, Product, Read, Strided, is_copy, needed_nodes


def with_epilogues(results: list[Node]) -> list[Node]:
    """The same results. A product takes over only what is its one reader."""
    nodes = needed_nodes(results)
    readers = Counter([*results, *(operand for node in nodes for operand in node.operands)])
    rewritten: dict[Node, Node] = {}
    for node in nodes:
        rebuilt = replace(node, operands=tuple(rewritten[operand] for operand in node.operands))
        private = [place for place, operand in enumerate(node.operands) if readers[operand] == 1]
        rewritten[node] = next(filter(None, (_folded(rebuilt, place) for place in private)), rebuilt)
    return [rewritten[result] for result in results]


def _folded(node: Node, place: int) -> Node | None:
    """The product that is this operand of `node`, with `node` as its epilogue; None if it cannot be."""
    source = node.operands[place]
    product = source.operation
    if is_copy(node) and isinstance(product, Call | Product):
        return source  # The call can write straight to where the copy was wanted.
    if not isinstance(node.operation, Apply) or not isinstance(product, Product) or product.activation:
        return None
    if node.dtype != wide(node.dtype):
        return None  # the epilogue would skip a rounding, and so results would depend on what was folded
    if node.operation.function in ACTIVATIONS and is_float(node.dtype):
        return replace(source, operation=replace(product, activation=node.operation.function))
    if node.operation.function == "add" and len(source.operands) == 2:
        bias = _one_for_each_column(node.operands[1 - place], product)
        return bias and replace(source, operands=(*source.operands, bias))
    return None


def _one_for_each_column(addend: Node, product: Product) -> Node | None:
    """The bias that `addend` repeats for each row, if it is in memory already."""
    rows = addend.operation
    repeats = isinstance(rows, Strided) and rows.merged_axes == [(product.n, 1), (product.m, 0)]
    row, offset = (addend.operands[0], rows.offset) if isinstance(rows, Strided) and repeats else (addend, 0)
    if not isinstance(row.operation, Read) or not (repeats or product.m == 1):
        return None
    return Node(Read(row.operation.view[offset : offset + product.n]), (), product.n, row.dtype)
