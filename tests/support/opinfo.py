"""Holds the importer to PyTorch's own sample inputs for its operators.

`python -m tests.support.opinfo` runs them all and rewrites docs/pytorch-operators.md.
"""

import re
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import wholeprog as wp
from tests.support.pytorch_models import Function, run_exported
from wholeprog.pytorch import export
from wholeprog.pytorch.recording import decompositions
from wholeprog.pytorch.rules.table import RULES

OPERATORS = {op.full_name: op for op in op_db}
SAMPLES = 6  # of each operator, spread evenly over those that PyTorch has
PAGE = Path(__file__).parents[2] / "docs" / "pytorch-operators.md"
# Their values are random or undefined, so only shapes and dtypes can be compared.
UNDEFINED = re.compile(
    r"(new_)?empty.*|rand.*|bernoulli|normal.*|uniform|cauchy|exponential|geometric|log_normal|multinomial"
    r"|nn\.functional\.(.*dropout.*(?<!without_train)|rrelu|fractional_max_pool.d)"
)


@dataclass
class Verdict:
    """`outcome` is "right", "refused", "untraced", "wrong" or "crashed"."""

    outcome: str
    detail: str = ""


def chosen_samples(op, dtype, count):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    places = torch.linspace(0, len(samples) - 1, min(count, len(samples))).round().int().tolist()
    return [samples[place] for place in places]


def is_random(op, sample):
    return UNDEFINED.fullmatch(op.full_name) or sample.kwargs.get("dropout_p") or "multi_head" in op.name


def compare(op, samples, target):
    """One plan computes all the samples. Each tensor among their arguments is an input."""
    leaves, structure = pytree.tree_flatten(
        [(each.input, each.args, each.kwargs) for each in samples], lambda x: isinstance(x, torch.Size)
    )
    tensors = [each.clone() for each in leaves if isinstance(each, torch.Tensor)]

    def results(*given):
        given = iter(given)
        calls = pytree.tree_unflatten(
            [next(given) if isinstance(x, torch.Tensor) else x for x in leaves], structure
        )
        # The samples' wrapper of a random operator sets the seed, which cannot be traced.
        return [pytree.tree_leaves(op.op(first, *args, **kwargs)) for first, args, kwargs in calls]

    try:
        expected = results(*(each.clone() for each in tensors))
        program = torch.export.export(Function(results), tuple(tensors))
    except Exception as error:
        return Verdict("untraced", type(error).__name__)
    try:
        found = run_exported(export(program), *tensors, target=target)
    except wp.PlanError as error:
        return Verdict("refused", str(error))
    for sample, ours, theirs in zip(samples, found, expected, strict=True):
        if is_random(op, sample):
            ours, theirs = (
                pytree.tree_map_only(torch.Tensor, torch.zeros_like, each) for each in (ours, theirs)
            )
        tolerance = 3e-2 if any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors) else 2e-4
        try:
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return Verdict("wrong", f"{sample.summary()}: {error}")
    return Verdict("right")


def verdict_on(name, dtype=None, count=SAMPLES, target="sm_86"):
    """None if PyTorch has no samples of that dtype. By default it is float32, or else int64 or bool."""
    op = OPERATORS[name]
    dtypes = [
        each
        for each in ([dtype] if dtype else [torch.float32, torch.int64, torch.bool])
        if each in op.supported_dtypes("cpu")
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = chosen_samples(op, dtypes[0], count) if dtypes else []
        return compare(op, samples, target) if samples else None


def core_operators():
    """Each of core ATen's operators, and whether it has a rule, a decomposition or needs neither."""
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, overload = name.partition("::")
        packet, _, overload = overload.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if namespace == "aten" and op is not None and torch.Tag.core in op.tags:
            yield str(op), op in RULES or op in decompositions() or packet.startswith("sym_")


def cause(verdict):
    """A refusal without the lines that it points to."""
    lines = [re.sub(r", at .*", "", line).strip() for line in verdict.detail.splitlines()]
    return ", ".join(lines[1:4]) if "cannot run" in lines[0] else ": ".join(lines)


def page(verdicts):
    by_outcome = defaultdict(dict)
    for name, verdict in verdicts.items():
        by_outcome[verdict.outcome][name] = verdict
    core = dict(core_operators())
    names = {
        outcome: ", ".join(f"`{name}`" for name in by_outcome[outcome]) or "None."
        for outcome in ("right", "untraced")
    }

    def rows(*outcomes):
        found = [
            f"| `{name}` | {cause(each)[:150]} |"
            for outcome in outcomes
            for name, each in by_outcome[outcome].items()
        ]
        return "\n".join(["| Operator | Why |", "|---|---|", *found]) if found else "None."

    lacking = [f"`{name}`" for name, covered in core.items() if not covered]
    return f"""# PyTorch's operators

`python -m tests.support.opinfo` writes this page, with PyTorch {torch.__version__.partition("+")[0]}.
[pytorch.md](pytorch.md) is the manual.

The importer has a rule or a decomposition for {len(core) - len(lacking)} of core ATen's {len(core)} operators
({1 - len(lacking) / len(core):.0%}). It lacks {", ".join(lacking)}.

The rest of the page comes from OpInfo, the table of sample inputs with which PyTorch tests itself. For each
of its entries, up to {SAMPLES} samples are exported, run on the software device for sm_86, and held to
eager PyTorch within 2e-4. They are float32, or int64 or bool where an entry takes no floats. For a random or
uninitialised result, only the shape and dtype are compared.

| Outcome | Entries, of {len(OPERATORS)} |
|---|---|
| Right | {len(by_outcome["right"])} |
| Refused before anything runs, for the cause listed below | {len(by_outcome["refused"])} |
| Not traced by `torch.export`, so they never reach the importer | {len(by_outcome["untraced"])} |
| Not run | {len(OPERATORS) - len(verdicts)} |
| A wrong value or a crash | {len(by_outcome["wrong"]) + len(by_outcome["crashed"])} |

## Wrong

{rows("wrong", "crashed")}

## Refused

{rows("refused")}

## Not traced

{names["untraced"]}

## Right

{names["right"]}
"""


def survey(names, **options):
    for name in names:
        try:
            verdict = verdict_on(name, **options)
        except Exception as error:
            verdict = Verdict("crashed", repr(error))
        if verdict:
            print(name, verdict.outcome, " ".join(verdict.detail.split())[:500], file=sys.stderr, flush=True)
            yield name, verdict


if __name__ == "__main__":
    torch.set_num_threads(1)
    PAGE.write_text(page(dict(survey(sorted(OPERATORS, key=str.lower)))))
