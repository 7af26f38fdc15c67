"""Arrays named on a command line: numbers, and .npy, .npz and .safetensors files, in and out."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any, BinaryIO

import numpy as np
import typer
from numpy.typing import NDArray

from wholeprog.errors import PlanError
from wholeprog.files import replacing
from wholeprog.runtime.program import Program

InputArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="NAME=NUMBER, NAME=FILE.npy, NAME.npy, or a .npz or .safetensors file of named arrays.",
    ),
]

_SUFFIXES = (".npy", ".npz", ".safetensors")
_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"


def set_inputs(program: Program, arguments: Sequence[str] | None) -> None:
    values: dict[str, Any] = {}
    for argument in arguments or ():
        for name, value in _read(argument):
            if name in values:
                raise PlanError(f"{name!r} is given twice, the second time by {argument}")
            values[name] = value
    dtypes = {storage.name: storage.dtype for storage in program.image.description.storages}
    for name, value in values.items():
        # .npy has no name for bfloat16 and its kin, and stores them as nameless bytes.
        nameless = isinstance(value, np.ndarray) and value.dtype.kind == "V" and value.dtype.names is None
        if (
            nameless
            and name in dtypes
            and dtypes[name].kind == "V"
            and dtypes[name].itemsize == value.itemsize
        ):
            values[name] = value.view(dtypes[name]) if value.dtype.type is np.void else value
    program.update(values)


def _read(argument: str) -> Iterator[tuple[str, Any]]:
    name, equals, text = argument.partition("=")
    if not equals or Path(argument).exists():
        yield from _read_file(Path(argument)).items()
    elif (number := _number(text)) is not None:
        yield name, number
    elif Path(text).suffix.lower() not in _SUFFIXES and not Path(text).is_file():
        raise PlanError(f"{argument}: {text!r} is neither a number nor a file")
    else:
        arrays = _read_file(Path(text))
        if name not in arrays and len(arrays) != 1:
            raise PlanError(f"{text} holds {list(arrays)}, and none of them is {name!r}")
        yield name, arrays[name] if name in arrays else next(iter(arrays.values()))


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


def _read_file(path: Path) -> dict[str, NDArray[Any]]:
    """Its first bytes tell a file's kind. Nothing is ever unpickled."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(_NPY_MAGIC):
            return {path.stem: np.load(path, allow_pickle=False)}
        if start.startswith(_ZIP_MAGIC) and start[8:] != b"{":
            with np.load(path, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
        if start[8:] == b"{":
            return _read_safetensors(path)
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError, NotImplementedError) as error:
        raise PlanError(f"cannot read {path}: {error}") from error
    raise PlanError(f"{path} is not a .npy, .npz or .safetensors file: it starts with {start!r}")


def _read_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    import_module("ml_dtypes")  # teaches numpy bfloat16
    try:
        return load_file(path)
    except (SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(error) from error


@dataclass(frozen=True)
class Output:
    path: Path
    names: tuple[str, ...]


def planned_output(argument: str, program: Program) -> Output:
    """Checked before the run, so that no result is computed only to be lost."""
    name, equals, text = argument.partition("=")
    named = bool(equals) and name in program
    path, buffers = Path(text if named else argument), tuple(program)
    if path.suffix.lower() not in _SUFFIXES:
        raise PlanError(f"the output {path} must end in {', '.join(_SUFFIXES)}")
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
    arrays = {name: np.asarray(program[name]) for name in output.names}
    writers = {".npy": _write_npy, ".npz": _write_npz, ".safetensors": _write_safetensors}
    try:
        with replacing(output.path) as file:
            writers[output.path.suffix.lower()](file, arrays)
    except OSError as error:
        raise PlanError(f"cannot write {output.path}: {error.strerror or error}") from error


def _write_npy(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    (array,) = arrays.values()
    np.save(file, array, allow_pickle=False)


def _write_npz(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    # np.savez takes names as keywords, so it cannot store a buffer called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_safetensors(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save

    try:
        file.write(save(dict(arrays)))
    except SafetensorError as error:
        raise PlanError(f"safetensors cannot hold these arrays ({error}); write a .npz file") from error
