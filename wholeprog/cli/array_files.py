"""Reading and writing .npy, .npz and .safetensors files, with the narrow floats that numpy lacks."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from wholeprog.dtypes import BY_SAFETENSORS_NAME, checked_dtype, is_float
from wholeprog.errors import FileError
from wholeprog.files import replacing

SUFFIXES = (".npy", ".npz", ".safetensors")

Reader = Callable[[], NDArray[Any]]

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"
_NPY_START_BYTES = 32  # as far as the dtype in the header
# np.save calls float8_e5m2 this, and np.load does not know the name.
_E5M2, _ONE_BYTE = b"'descr': '<f1'", b"'descr': '|V1'"
_DAMAGE = (
    ValueError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
    NotImplementedError,
    SafetensorError,
)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise FileError(f"cannot read {path}: {error}") from error


def read_arrays(path: Path) -> dict[str, Reader]:
    """For each array of a file, a function that reads it. Its first bytes tell a file's kind."""
    with _reading(path), path.open("rb") as file:
        start = file.read(9)
        if start.startswith(_NPY_MAGIC):
            array = _read_npy(file)
            return {path.stem: lambda: array}
        if start[8:] == b"{":
            with safe_open(path, "np"):  # which checks the whole header
                size = int.from_bytes(start[:8], "little")
                header = json.loads(b"{" + file.read(size - 1))
            header.pop("__metadata__", None)
            return {name: partial(_read_tensor, path, 8 + size, name, each) for name, each in header.items()}
        if start.startswith(_ZIP_MAGIC):
            archive = zipfile.ZipFile(path)  # It stays open for as long as a reader does.
            members = [name for name in archive.namelist() if not name.endswith("/")]
            return {name.removesuffix(".npy"): partial(_read_member, path, archive, name) for name in members}
    raise FileError(f"{path} is not a .npy, .npz or .safetensors file: it starts with {start!r}")


def _read_member(path: Path, archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with _reading(path), archive.open(name) as member:
        return _read_npy(member)


def _read_npy(file: IO[bytes]) -> NDArray[Any]:
    """Nothing is ever unpickled."""
    file.seek(0)
    start = file.read(_NPY_START_BYTES)
    if _E5M2 in start:
        mended = io.BytesIO(start.replace(_E5M2, _ONE_BYTE) + file.read())
        return np.lib.format.read_array(mended).view(checked_dtype("float8_e5m2", "the file"))
    file.seek(0)
    array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    (field, *others) = array.dtype.names or ("",)
    if not others and field.startswith("float") and array.dtype[0] == np.dtype("V1"):
        return array.view(checked_dtype(field, "the file"))
    return array


def _read_tensor(path: Path, data_offset: int, name: str, entry: Mapping[str, Any]) -> NDArray[Any]:
    """safetensors.numpy itself reads no 8-bit float."""
    if entry["dtype"] not in BY_SAFETENSORS_NAME:
        raise FileError(f"{name!r} of {path} is {entry['dtype']}, which is not a dtype that buffers have")
    first, stop = entry["data_offsets"]
    with _reading(path):
        data = np.fromfile(path, np.uint8, stop - first, offset=data_offset + first)
        return data.view(BY_SAFETENSORS_NAME[entry["dtype"]].dtype).reshape(entry["shape"])


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write arrays atomically, in the format that the path's suffix names."""
    writers = {".npy": _write_npy, ".npz": _write_npz, ".safetensors": _write_safetensors}
    try:
        with replacing(path) as file:
            writers[path.suffix.lower()](file, arrays)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def _write_npy(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    (array,) = arrays.values()
    if is_float(array.dtype) and array.itemsize == 1:
        # There are several floats of one byte, so a field's name says which this is.
        array = array.view([(array.dtype.name, "V1")])
    np.save(file, array, allow_pickle=False)


def _write_npz(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    # np.savez takes names as keywords, so it cannot store a buffer called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                _write_npy(member, {name: array})


def _write_safetensors(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    try:
        file.write(save(dict(arrays)))
    except SafetensorError as error:
        raise FileError(f"safetensors cannot hold these arrays ({error}); write a .npz file") from error
