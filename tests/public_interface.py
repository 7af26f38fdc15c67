"""The record of what users may rely on. `python -m tests.public_interface` adds what is new to it."""

import importlib
import importlib.util
import inspect
import json
import re
from pathlib import Path

import typer

from wholeprog.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "fixtures" / "public-interface.json"
SUBPACKAGES = (
    "plan", "regions", "realize", "analysis", "kernels", "tensor", "driver", "simulator", "pytorch", "triton",
    "testing",
)  # fmt: skip
MODULES = ("wholeprog", *(f"wholeprog.{name}" for name in SUBPACKAGES))
# Its names are held against the record wherever torch is installed, as it is after `make test-long`.
UNAVAILABLE = () if importlib.util.find_spec("torch") else ("wholeprog.pytorch",)


def parameters(function):
    """As in a signature, with "=" after one that has a default; None for what is not called."""
    if isinstance(function, classmethod | staticmethod):
        function = function.__func__
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=")


def members(cls):
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("wholeprog"):
            for name, value in (dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))).items():
                if not name.startswith("_"):
                    yield name, parameters(value) if inspect.isroutine(value) else None


def python_names():
    for module in (importlib.import_module(name) for name in MODULES if name not in UNAVAILABLE):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", parameters(value)
            if inspect.isclass(value):
                yield from ((f"{module.__name__}.{name}.{member}", p) for member, p in members(value))


def command_names():
    for name in COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command()(importlib.import_module(f"wholeprog.cli.{name}").command)
        command = typer.main.get_command(app)
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield f"wholeprog {name}", ", ".join(each.name + "=" * (not each.required) for each in arguments)
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        yield from ((f"wholeprog {name} {flag}", None) for flag in flags if flag.startswith("-"))


def current():
    return dict([*python_names(), *command_names()])


def promised(interface):
    """Exports and commands, and of a class's members and constructor those that the manual mentions."""
    pages = (ROOT / "docs").glob("*.md")
    # The names in the table of operators are PyTorch's.
    manual = "".join(page.read_text() for page in pages if page.name != "pytorch-operators.md")
    mentioned, calls = set(re.findall(r"[`.](\w+)", manual)), set(re.findall(r"(\w+)\(", manual))
    kept = {}
    for name, signature in interface.items():
        owner, _, last = name.rpartition(".")
        if owner in MODULES and last[0].isupper():
            kept[name] = signature if last in calls else None
        elif not owner or owner in MODULES or last in mentioned:
            kept[name] = signature
    return kept


def accepts_every_call(new, old):
    """Whether parameters were only added, with defaults and after those that can be given by position."""

    def split(signature):
        words = [word for word in signature.split(", ") if word]
        end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
        required = {word for word in words if word.isidentifier()}
        return [word.rstrip("=") for word in words[:end]], {w.rstrip("=") for w in words} - {"*"}, required

    if old is None or new is None:
        return old is None
    (old_order, old_names, old_required), (order, names, required) = split(old), split(new)
    return order[: len(old_order)] == old_order and old_names <= names and required <= old_required


def broken(recorded, interface):
    return [
        f"{name}({old or ''})"
        for name, old in recorded.items()
        if not name.startswith(UNAVAILABLE)
        and (name not in interface or not accepts_every_call(interface[name], old))
    ]


if __name__ == "__main__":
    recorded, interface = json.loads(RECORD.read_text()), current()
    if lost := broken(recorded, interface):
        raise SystemExit(f"these no longer work as recorded: {', '.join(lost)}")
    kept = {name: signature for name, signature in promised(interface).items() if signature is not None}
    RECORD.write_text(json.dumps(promised(interface) | recorded | kept, indent=0, sort_keys=True) + "\n")
