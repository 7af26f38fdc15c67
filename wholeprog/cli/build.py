"""`wholeprog build`: a Python file that makes a plan, to a .wplan file."""

from __future__ import annotations

import sys
import traceback
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from wholeprog.cli.output import JsonOption, TargetOption, print_json, table_sizes, visible
from wholeprog.compiler.sources import clean, decode, read_file
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import SM86, find_target
from wholeprog.errors import Error, FileError, PlanError
from wholeprog.image.description import SIZE_LIMIT
from wholeprog.image.image import Image
from wholeprog.plan.layout import Layout
from wholeprog.plan.plan import TypedPlan
from wholeprog.realize import realize
from wholeprog.realize.profiling import profiled

_MODULE = "__wholeprog_plan__"  # not "__main__", so that the file's own demo does not run


def command(
    source: Annotated[
        Path, typer.Argument(metavar="PLAN.py", help="Defines `plan`, or a function that returns it.")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="PLAN.wplan by default.")] = None,
    target: TargetOption = "",
    name: Annotated[str, typer.Option(help="What the file calls its plan.")] = "plan",
    dispatch: Annotated[str, typer.Option(help="v1, chained or graph.")] = "v1",
    profile: Annotated[bool, typer.Option("--profile", help="Put a timestamp after every launch.")] = False,
    size_limit: Annotated[int, typer.Option(help="Refuse tables of more bytes than this.")] = SIZE_LIMIT,
    json: JsonOption = False,
) -> None:
    """Run a Python file, realize its plan (for sm_86 by default), and save the image."""
    output = output or source.with_suffix(".wplan")
    if output.resolve() == source.resolve():
        raise PlanError(f"{output} is the plan's own source; choose another output with -o")
    wanted = find_target(target) if target else None
    plan, layout = _evaluate(source, name)
    if isinstance(plan, Schedule):
        plan = Plan(plan)
    if isinstance(plan, Plan):
        plan = plan.bind(wanted or SM86, layout, size_limit=size_limit)
    if not isinstance(plan, TypedPlan):
        advice = "; leave out .realize(), which this command calls" if isinstance(plan, Image) else ""
        raise PlanError(
            f"{name!r} of {source} is {plan!r}, and must be a wp.Plan, a schedule or a TypedPlan{advice}"
        )
    if wanted not in (None, plan.target):
        raise PlanError(f"{source} makes a typed plan for {plan.target}, not for {wanted}")
    image = realize(profiled(plan) if profile else plan, dispatch, size_limit=size_limit)
    image.save(output)

    report = {"file": str(output), "file_bytes": output.stat().st_size, "target": image.target.name}
    if json:
        print_json({**report, "launches": image.launch_count, "tables": table_sizes(image)})
    else:
        print(
            f"{visible(output)}: {image.launch_count:,} launches for {image.target}, "
            f"{image.description.table_bytes:,} bytes of tables in a file of {report['file_bytes']:,}"
        )


def _python_text(source: Path) -> str:
    """As Python reads it. What Python itself would not run, such as UTF-16, is read like any other text."""
    data = read_file(source)
    try:
        return clean(decode_source(data), str(source))
    except (SyntaxError, UnicodeError, LookupError, FileError):
        return decode(data, str(source))


def _evaluate(source: Path, name: str) -> tuple[Any, Any]:
    """The file's plan, and its `layout` if it has one. An error in it is reported by line."""
    text = _python_text(source)
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(source)
    sys.path.insert(0, str(source.resolve().parent))
    try:
        exec(compile(text, str(source), "exec", dont_inherit=True), vars(module))
        found = getattr(module, name, None)
        plan = found() if callable(found) else found
    except (Exception, SystemExit) as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source)
        ]
        where = f"{source}:{frames[-1].lineno}" if frames else source
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        cause = "it exits before its plan can be saved" if isinstance(error, SystemExit) else f"{kind}{error}"
        raise PlanError(f"{where}: {cause}") from error
    if plan is None:
        raise PlanError(
            f"{source} does not define {name!r}: add `{name} = wp.Plan(...)`, or choose one with --name"
        )
    layout = getattr(module, "layout", None)
    return plan, layout if isinstance(layout, Layout) else None
