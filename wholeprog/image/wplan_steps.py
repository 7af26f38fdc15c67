"""The "steps" extension of a .wplan file: effects, computed words, and how batches are fed.

They share one list of expressions, in which a repeat's index is the same atom wherever it is used.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from construct import Flag, If, Int8ul, LazyBound, Struct, VarInt, ZigZag, this

from wholeprog.image.control import BatchFeed, ComputedSites, Feed, FeedLoop, Segment
from wholeprog.image.description import Description
from wholeprog.image.effects import Effects, ForkSymbol, Repeats, RepeatSymbol, StorageAccess, TemporarySymbol
from wholeprog.image.symbols import TableName
from wholeprog.image.wplan_expressions import EXPRESSIONS, SUM, ExpressionReader, ExpressionWriter
from wholeprog.image.wplan_fields import recipe_fields, recipe_from, sites_fields, sites_from
from wholeprog.image.wplan_layout import RECIPE, SITES, TEXT, list_of
from wholeprog.plan.effects import Use
from wholeprog.plan.expressions import Requirement

Fields = dict[str, Any]

_REPEATS = list_of(Struct("atom" / VarInt, "first" / VarInt, "stride" / VarInt))
_RANGE = Struct("start" / VarInt, "stop" / VarInt)
_NO_GUARD = -1

_SEGMENT = Struct("entry" / VarInt, "ordinals" / list_of(_RANGE))
_LOOP = Struct(
    "atom" / VarInt,
    "entry_stride" / VarInt,
    "ordinal_stride" / VarInt,
    "first" / VarInt,
    "repeats" / _REPEATS,
    "body" / LazyBound(lambda: _FEED),
)
_FEED: Any = list_of(
    Struct(
        "guard" / ZigZag,
        "is_loop" / Flag,
        "loop" / If(this.is_loop, _LOOP),
        "segment" / If(lambda step: not step.is_loop, _SEGMENT),
    )
)
_ACCESS = Struct("storage" / VarInt, "start" / SUM, "size" / VarInt, "use" / Int8ul, "temporary" / ZigZag)

STEPS = Struct(
    "expressions" / EXPRESSIONS,
    "effects"
    / list_of(
        Struct("accesses" / list_of(_ACCESS), "anything" / Flag, "promised" / Flag, "repeats" / _REPEATS)
    ),
    "effect_recipe" / RECIPE,
    "forks" / list_of(Struct("edges" / list_of(VarInt), "repeats" / _REPEATS)),
    "temporaries"
    / list_of(
        Struct("name" / TEXT, "storage" / VarInt, "offset" / VarInt, "size" / VarInt, "repeats" / _REPEATS)
    ),
    "computed_sites"
    / list_of(
        Struct(
            "table" / Int8ul,
            "sites" / SITES,
            "size" / Int8ul,
            "value" / SUM,
            "axes" / list_of(VarInt),
            "window" / _RANGE,
        )
    ),
    "requirements" / list_of(Struct("value" / SUM, "least" / ZigZag, "most" / ZigZag, "reason" / TEXT)),
    "feeds" / list_of(Struct("steps" / _FEED, "strides" / list_of(VarInt))),
)


def steps_fields(description: Description) -> Fields | None:
    writer = ExpressionWriter()

    def repeats(symbols: Repeats) -> list[Fields]:
        return [
            {"atom": writer.atom(index), "first": first, "stride": stride} for index, first, stride in symbols
        ]

    def feed(steps: Feed) -> list[Fields]:
        return [
            {
                "guard": _NO_GUARD if step.guard is None else step.guard,
                "is_loop": isinstance(step, FeedLoop),
                "loop": loop(step) if isinstance(step, FeedLoop) else None,
                "segment": None
                if isinstance(step, FeedLoop)
                else {"entry": step.entry, "ordinals": list(map(_ends, step.ordinals))},
            }
            for step in steps
        ]

    def loop(step: FeedLoop) -> Fields:
        return step._asdict() | {
            "repeats": repeats(step.repeats),
            "atom": writer.atom(step.pass_index),
            "body": feed(step.body),
        }

    def effects(each: Effects) -> Fields:
        outer = repeats(each.repeats)
        accesses = [access._asdict() | {"start": writer.sum(access.start)} for access in each.accesses]
        return {"repeats": outer, "accesses": accesses, "anything": each.anything, "promised": each.promised}

    def computed(each: ComputedSites) -> Fields:
        axes = list(map(writer.atom, each.axes))
        return vars(each) | {
            "axes": axes,
            "sites": sites_fields(each.sites),
            "value": writer.sum(each.value),
            "window": _ends(each.window),
        }

    parts = {
        "feeds": [{"steps": feed(each.steps), "strides": each.strides} for each in description.feeds],
        "effects": list(map(effects, description.effects)),
        "forks": [{"edges": each.edges, "repeats": repeats(each.repeats)} for each in description.forks],
        "temporaries": [
            each._asdict() | {"repeats": repeats(each.repeats)} for each in description.temporaries
        ],
        "computed_sites": list(map(computed, description.computed_sites)),
        "requirements": [vars(each) | {"value": writer.sum(each.value)} for each in description.requirements],
    }
    shared = {"expressions": writer.fields, "effect_recipe": recipe_fields(description.effect_recipe)}
    return parts | shared if any(parts.values()) else None


def with_steps(description: Description, fields: Any) -> Description:
    try:
        return _with_steps(description, fields, ExpressionReader(fields.expressions, description.scalars))
    except LookupError as error:
        raise ValueError(f"an expression names something that is missing ({error})") from error


def _with_steps(description: Description, fields: Any, reader: ExpressionReader) -> Description:
    def repeats(symbols: Any) -> Repeats:
        return tuple(RepeatSymbol(reader.index(each.atom), each.first, each.stride) for each in symbols)

    def step(each: Any) -> Segment | FeedLoop:
        guard, loop = None if each.guard == _NO_GUARD else each.guard, each.loop
        if not each.is_loop:
            return Segment(each.segment.entry, tuple(map(_range, each.segment.ordinals)), guard)
        strides = loop.entry_stride, loop.ordinal_stride
        return FeedLoop(
            reader.index(loop.atom),
            *strides,
            loop.first,
            repeats(loop.repeats),
            guard,
            tuple(map(step, loop.body)),
        )

    def access(each: Any) -> StorageAccess:
        start = reader.sum(each.start)
        return StorageAccess(
            each.storage, start if start.terms else start.constant, each.size, Use(each.use), each.temporary
        )

    def computed(each: Any) -> ComputedSites:
        axes = tuple(map(reader.index, each.axes))
        return ComputedSites(
            TableName(each.table),
            sites_from(each.sites),
            each.size,
            reader.sum(each.value),
            axes,
            _range(each.window),
        )

    return replace(
        description,
        effects=tuple(
            Effects(tuple(map(access, each.accesses)), each.anything, each.promised, repeats(each.repeats))
            for each in fields.effects
        ),
        effect_recipe=recipe_from(fields.effect_recipe),
        forks=tuple(ForkSymbol(tuple(each.edges), repeats(each.repeats)) for each in fields.forks),
        temporaries=tuple(
            TemporarySymbol(each.name, each.storage, each.offset, each.size, repeats(each.repeats))
            for each in fields.temporaries
        ),
        computed_sites=tuple(map(computed, fields.computed_sites)),
        requirements=tuple(
            Requirement(reader.sum(each.value), each.least, each.most, each.reason)
            for each in fields.requirements
        ),
        feeds=tuple(BatchFeed(tuple(map(step, each.steps)), tuple(each.strides)) for each in fields.feeds),
    )


def _ends(numbers: range) -> Fields:
    return {"start": numbers.start, "stop": numbers.stop}


def _range(fields: Any) -> range:
    return range(fields.start, fields.stop)
