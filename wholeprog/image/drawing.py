"""A batch's launches as a Graphviz graph: a box for each stage, and an arrow for each dependency."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from wholeprog.image.batch_order import BatchOrder

MOST_DRAWN = 500  # launches; Graphviz takes minutes over many more


def dot_text(order: BatchOrder) -> str:
    """A solid arrow is a link between two QMDs. A dashed one is a dependency that a wait or a chain keeps."""
    return "".join(f"{line}\n" for line in _lines(order))


def _lines(order: BatchOrder) -> Iterator[str]:
    drawn = {slot: position for position, slot in enumerate(order.slots[:MOST_DRAWN])}
    links = {
        (drawn[before], position): None
        for slot, position in drawn.items()
        if (before := slot._replace(place=slot.place - 1)) in drawn
    }
    subjects: dict[tuple[int, int], dict[str, None]] = {pair: {} for pair in links}
    for each in order.dependencies():
        if each.later >= MOST_DRAWN:
            break
        if not order.is_concurrent(each):
            subjects.setdefault((each.earlier, each.later), {})[order.subject(each)] = None

    yield "digraph batch {"
    yield "  node [shape=box];"
    if len(order.written) > MOST_DRAWN or not order.whole:
        yield f"  label={_quoted(f'The first {len(drawn)} launches')};"
    for stage in sorted({slot.stage for slot in drawn}):
        yield f"  subgraph cluster_{stage} {{"
        yield f"    label={_quoted(f'Stage {stage}, then a wait: {order.reason_for_wait(stage)}')};"
        for position in (position for slot, position in drawn.items() if slot.stage == stage):
            yield f"    n{position} [label={_quoted(order.name(order.written[position]))}];"
        yield "  }"
    for (earlier, later), shared in subjects.items():
        style = "solid" if (earlier, later) in links else "dashed"
        yield f"  n{earlier} -> n{later} [style={style}, label={_quoted(', '.join(shared))}];"
    yield "}"


def _quoted(text: str) -> str:
    """Graphviz reads escapes and HTML entities in a label, and names must stay text."""
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    lines = (
        line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for line in textwrap.wrap(printable, 60)
    )
    return '"' + "\\n".join(lines) + '"'
