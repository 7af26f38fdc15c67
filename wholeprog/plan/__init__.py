"""The typed plan, for compilers that emit plans. `wholeprog.realize.realize` turns one into an image."""

from wholeprog.plan.declarations import BufferDeclaration, ScalarBound, ScalarDeclaration
from wholeprog.plan.effects import Effect, Span, Use
from wholeprog.plan.expressions import PassIndex
from wholeprog.plan.iterations import (
    Adjustment,
    Affine,
    BlockAt,
    Column,
    CopiesOf,
    EveryBlock,
    Iteration,
    QuotientRemainder,
    Scope,
    Table,
    Unchanged,
)
from wholeprog.plan.launches import Append, Concurrent, Empty, LaunchSchedule, One, Repeat
from wholeprog.plan.layout import Layout
from wholeprog.plan.parameters import (
    Patch,
    argument_offset,
    computed_patch,
    f32_patch,
    pointer_patch,
    scalar_patch,
    table_pair_patch,
    u32_pair_patch,
    u32_patch,
)
from wholeprog.plan.plan import Expected, TypedPlan, place
from wholeprog.plan.steps import Copy, Fill, Indirect, Replay, When
from wholeprog.plan.submissions import (
    AppendBatches,
    Batch,
    NoBatches,
    OneBatch,
    Profiled,
    RepeatBatches,
    SubmissionSchedule,
)
from wholeprog.plan.templates import LaunchTemplate

__all__ = [
    "Adjustment",
    "Affine",
    "Append",
    "AppendBatches",
    "Batch",
    "BlockAt",
    "BufferDeclaration",
    "Column",
    "Concurrent",
    "CopiesOf",
    "Copy",
    "Effect",
    "Empty",
    "EveryBlock",
    "Expected",
    "Fill",
    "Indirect",
    "Iteration",
    "LaunchSchedule",
    "LaunchTemplate",
    "Layout",
    "NoBatches",
    "One",
    "OneBatch",
    "PassIndex",
    "Patch",
    "Profiled",
    "QuotientRemainder",
    "Repeat",
    "RepeatBatches",
    "Replay",
    "ScalarBound",
    "ScalarDeclaration",
    "Scope",
    "Span",
    "SubmissionSchedule",
    "Table",
    "TypedPlan",
    "Unchanged",
    "Use",
    "When",
    "argument_offset",
    "computed_patch",
    "f32_patch",
    "place",
    "pointer_patch",
    "scalar_patch",
    "table_pair_patch",
    "u32_pair_patch",
    "u32_patch",
]
