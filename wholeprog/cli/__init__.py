"""The `wholeprog` command. A user's mistake ends in a short message and exit status 1 or 2."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from pathlib import Path

import typer

from wholeprog.errors import Error
from wholeprog.files import user_path

__all__ = ["main"]

# Each is the function `command` of the module of that name, in the order that --help lists them.
COMMANDS = (
    "demo",
    "build",
    "export",
    "run",
    "exec",
    "inspect",
    "verify",
    "profile",
    "asm",
    "disasm",
    "lower",
    "kernels",
    "doctor",
    "selftest",
)

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, from `sys.argv` by default, and exit with its status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_root)
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        module = import_module(f"wholeprog.cli.{name}")
        app.command(name, context_settings=getattr(module, "SETTINGS", None))(
            _with_user_paths(module.command)
        )
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            app(words, prog_name="wholeprog")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains again
        sys.exit(1)
    except (Error, OSError, MemoryError) as error:
        print(f"wholeprog: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _with_user_paths(command: Callable[..., None]) -> Callable[..., None]:
    """A shell leaves the ~ of `--output=~/file` alone, so each path argument is expanded here."""

    def expanded(value: object) -> object:
        if isinstance(value, list):
            return list(map(expanded, value))
        return user_path(value) if isinstance(value, Path) else value

    @wraps(command)
    def run(**arguments: object) -> None:
        command(**{name: expanded(value) for name, value in arguments.items()})

    return run


def _print_warning(message: Warning | str, *_where: object, **_more: object) -> None:
    print(f"wholeprog: warning: {message}", file=sys.stderr)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"wholeprog {version('wholeprog')}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Plan whole GPU programs into raw tables, and run them with no CUDA runtime."""
