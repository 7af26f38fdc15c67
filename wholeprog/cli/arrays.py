"""Arrays named on a command line: numbers and files as inputs, and files as outputs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from wholeprog.cli.array_files import SUFFIXES, read_arrays, write_arrays
from wholeprog.dtypes import DType, is_float
from wholeprog.errors import FileError, PlanError, PlanWarning
from wholeprog.files import user_path
from wholeprog.runtime.program import Program

InputArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="NAME=NUMBER, NAME=FILE.npy, NAME.npy, or a .npz or .safetensors file of named arrays.",
    ),
]

_LISTED_NAMES = 8


def set_inputs(program: Program, arguments: Sequence[str] | None) -> None:
    values: dict[str, Any] = {}
    for argument in arguments or ():
        for name, value in _read(argument, program):
            if name in values:
                raise PlanError(f"{name!r} is given twice, the second time by {argument}")
            values[name] = value
    dtypes = {storage.name: storage.dtype for storage in program.image.description.storages}
    for name, value in values.items():
        if isinstance(value, np.ndarray) and name in dtypes:
            values[name] = _typed(value, dtypes[name], name)
    program.update(values)


def _typed(array: NDArray[Any], wanted: DType, name: str) -> NDArray[Any]:
    """np.save stores bfloat16 and most 8-bit floats as nameless bytes, so the buffer says what they are."""
    is_nameless = array.dtype.type is np.void and array.dtype.names is None
    is_narrow_float = is_float(wanted) and not issubclass(wanted.type, np.floating)
    if not (is_nameless and is_narrow_float and wanted.itemsize == array.itemsize):
        return array
    if wanted.itemsize == 1:
        warnings.warn(
            f"the file for {name!r} does not say which 8-bit float it holds, and is taken for {wanted}. "
            f"To say so, save array.view([({wanted.name!r}, 'V1')]), or use a .safetensors file",
            PlanWarning,
            stacklevel=1,
        )
    return array.view(wanted)


def _read(argument: str, program: Program) -> Iterator[tuple[str, Any]]:
    name, equals, text = argument.partition("=")
    if not equals or os.path.exists(user_path(argument)):
        arrays = read_arrays(user_path(argument))
        extra = [name for name in arrays if name not in program]
        if 0 < len(extra) < len(arrays):  # A file of which nothing fits is a mistake, which `update` words.
            more = f" and {len(extra) - _LISTED_NAMES:,} more" * (len(extra) > _LISTED_NAMES)
            warnings.warn(
                f"the plan has no use for {str(extra[:_LISTED_NAMES])[1:-1]}{more} of {argument}. "
                f"To take only some arrays, name each as NAME={argument}",
                PlanWarning,
                stacklevel=1,
            )
            arrays = {name: read for name, read in arrays.items() if name in program}
        yield from ((name, read()) for name, read in arrays.items())
    elif (number := _number(text)) is not None:
        yield name, number
    elif Path(text).suffix.lower() not in SUFFIXES and not os.path.isfile(user_path(text)):
        raise PlanError(f"{argument}: {text!r} is neither a number nor a file")
    else:
        arrays = read_arrays(user_path(text))
        if name not in arrays and len(arrays) != 1:
            raise FileError(f"{text} holds {list(arrays)}, and none of them is {name!r}")
        yield name, (arrays[name] if name in arrays else next(iter(arrays.values())))()


def _number(text: str) -> int | float | None:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    readers: tuple[Callable[[str], int | float], ...] = (int, lambda digits: int(digits, 0), float)
    for read in readers:
        try:
            return read(text)
        except ValueError:
            pass
    return None


@dataclass(frozen=True)
class Output:
    """A file to write, and the buffers that go into it."""

    path: Path
    names: tuple[str, ...]


def planned_outputs(arguments: Sequence[str], program: Program) -> list[Output]:
    """Checked before the run, so that no result is computed only to be lost. Outputs to one file share it."""
    by_file: dict[str, Output] = {}
    for argument in arguments:
        output = _planned_output(argument, program)
        earlier = by_file.get(os.path.realpath(output.path), output)
        names = tuple(dict.fromkeys(earlier.names + output.names))
        suffixes = {earlier.path.suffix.lower(), output.path.suffix.lower()}
        if len(suffixes) > 1:
            raise PlanError(f"the outputs {earlier.path} and {output.path} are one file")
        if suffixes == {".npy"} and len(names) > 1:
            raise PlanError(f"{output.path} holds one array, and is the output of {' and '.join(names)}")
        by_file[os.path.realpath(output.path)] = Output(earlier.path, names)
    return list(by_file.values())


def _planned_output(argument: str, program: Program) -> Output:
    name, equals, text = argument.partition("=")
    named = bool(equals) and name in program
    path, buffers = user_path(text if named else argument), tuple(program)
    if path.suffix.lower() not in SUFFIXES:
        raise PlanError(f"the output {path} must end in {', '.join(SUFFIXES)}")
    if not path.parent.is_dir() or path.is_dir():
        raise PlanError(
            f"cannot write {path}: "
            + ("it is a folder" if path.is_dir() else f"there is no folder {path.parent}")
        )
    if named:
        return Output(path, (name,))
    if equals and "/" not in name:
        raise PlanError(f"the output {argument} names {name!r}, and the image's buffers are {list(buffers)}")
    if path.suffix.lower() != ".npy" or len(buffers) == 1:
        return Output(path, buffers)
    if path.stem not in program:
        raise PlanError(f"a .npy file holds one array: write NAME={path}, with one of {list(buffers)}")
    return Output(path, (path.stem,))


def write_output(output: Output, program: Program) -> None:
    write_arrays(output.path, {name: np.asarray(program[name]) for name in output.names})
