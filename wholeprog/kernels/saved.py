"""Compiled catalog kernels in one file, for machines with no compiler.

The file is a zip archive of cubins and `index.json`, which gives each one's source file, name expression,
target and the digest of the source that it was compiled from. variants.py says why a kernel that one release
saved fits the launches of every later one.
"""

from __future__ import annotations

import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from wholeprog.compiler.builders import MAIN_TARGETS
from wholeprog.compiler.sources import read_file
from wholeprog.dsl.launches import Launch
from wholeprog.dsl.schedule import Schedule, steps_within
from wholeprog.encoding.targets import Target, find_target
from wholeprog.errors import PlanError, PlanWarning
from wholeprog.kernels import stored
from wholeprog.kernels.registry import as_dtype
from wholeprog.kernels.selection import Entry
from wholeprog.kernels.variants import EarlierCubin, KernelVariant, fall_back_on, use_cubin, variant_of

_FORMAT = stored.StoredFormat("wholeprog kernel archive", version=1)
_INDEX = "index.json"
_MOST_MEMBER_BYTES = 1 << 26  # far above any real member, so that a damaged size cannot exhaust memory

# Wrong results that released kernels gave, by the kernels' names. Only ever append: an index records how many
# of these its kernels already had corrected.
_FLAWS = (
    (r"normalize<\w+, true,", "the layer norm of a constant row is not quite zero"),
    (r"attention_(tiled|tensor)<", "a masked value that is NaN or infinite reaches earlier queries"),
)


def save_compiled(
    path: str | os.PathLike[str],
    wanted: Schedule | Iterable[Entry],
    *,
    targets: Iterable[str | Target] = MAIN_TARGETS,
    dtypes: Iterable[DTypeLike] | None = None,
) -> list[str]:
    """Compile and save the catalog kernels that a schedule launches, or all that some entries may launch.

    `dtypes` narrows the entries. Returns the kernels' names.
    """
    chosen = [find_target(target) for target in _listed(targets)]
    found = launched_variants(wanted) if isinstance(wanted, Schedule) else _offered(wanted, dtypes)
    variants = sorted(set(found), key=lambda variant: variant.name)
    if not variants or not chosen:
        raise PlanError(
            f"there is nothing to save: {len(variants)} catalog kernels for {len(chosen)} targets"
        )

    members, index = {}, []
    for target in dict.fromkeys(chosen):
        for variant in variants:
            member = f"{target.name}/{variant.digest}.cubin"
            members[member] = variant.cubin(target)
            source = {"file": variant.file, "name": variant.name, "digest": variant.digest}
            index.append({**source, "target": target.name, "member": member})
    members[_INDEX] = json.dumps(_FORMAT.document(corrections=len(_FLAWS), kernels=index), indent=1).encode()
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for member, contents in members.items():  # a bare ZipInfo has a fixed date, so the bytes repeat
            archive.writestr(zipfile.ZipInfo(member), contents, zipfile.ZIP_DEFLATED)
    stored.write(path, data.getvalue())
    return [variant.name for variant in variants]


def load_compiled(path: str | os.PathLike[str]) -> list[str]:
    """Have later calls take their kernels from a saved file. Returns the kernels' names.

    A kernel whose source has changed since it was saved is compiled afresh where there is a compiler, and is
    taken from the file where there is none.
    """
    usable, unknown = [], set()
    with _FORMAT.reading(path), zipfile.ZipFile(io.BytesIO(read_file(Path(path)))) as archive:
        index = {"corrections": 0} | _FORMAT.parsed(_member(archive, _INDEX))
        corrections, listed = stored.typed(index, corrections=int, kernels=list)
        for fields in listed:
            file, name, digest, target, member = stored.typed(
                fields, file=str, name=str, digest=str, target=str, member=str
            )
            variant, cubin = KernelVariant(file, name), _member(archive, member)
            if variant.exists:
                usable.append((variant, find_target(target), cubin, digest))
            else:
                unknown.add(name)
    for variant, chip, cubin, digest in usable:
        if digest == variant.digest:
            use_cubin(variant, chip, cubin)
        else:
            flaws = tuple(flaw for names, flaw in _FLAWS[corrections:] if re.match(names, variant.name))
            fall_back_on(variant, chip, EarlierCubin(cubin, flaws))
    if unknown:
        message = (
            f"{len(unknown)} kernels in {str(path)!r} are from another release, which this one never launches"
        )
        warnings.warn(message, PlanWarning, stacklevel=2)
    return sorted({variant.name for variant, *_ in usable})


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.namelist():
        raise KeyError(name)
    if archive.getinfo(name).file_size > _MOST_MEMBER_BYTES:
        raise ValueError(f"{name!r} has more than {_MOST_MEMBER_BYTES:,} bytes")
    return archive.read(name)


def _listed(one_or_many: Any) -> list[Any]:
    many = isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str)
    return list(one_or_many) if many else [one_or_many]


def _offered(entries: Iterable[Entry], dtypes: Iterable[DTypeLike] | None) -> Iterator[KernelVariant]:
    if dtypes is not None:
        dtypes = [as_dtype(dtype) for dtype in _listed(dtypes)]
    for entry in _listed(entries):
        if not isinstance(entry, Entry):
            raise PlanError(
                f"what is saved is a schedule, or entries from kernels.entries(), not {entries!r:.60}"
            )
        for dtype in entry.dtypes:
            if dtypes is None or dtype in dtypes:
                yield from entry.variants(dtype)


def launched_variants(schedule: Schedule) -> Iterator[KernelVariant]:
    for part in steps_within(schedule):
        if isinstance(part, Launch) and (variant := variant_of(part.form.kernel)):
            yield variant
