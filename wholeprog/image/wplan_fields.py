"""A description to the fields of the .wplan layouts, and back. What is malformed raises ValueError."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from wholeprog.dtypes import DType, checked_dtype
from wholeprog.encoding.targets import find_target
from wholeprog.image import wplan_layout as layout
from wholeprog.image.description import Description
from wholeprog.image.recipe import (
    Block,
    Delta,
    Edit,
    Excerpt,
    Frames,
    Literal,
    Recipe,
    Repeated,
    Shift,
    SomeFrames,
    Zeros,
    frames,
    literal,
)
from wholeprog.image.sites import Sites
from wholeprog.image.symbols import (
    AnchoredSites,
    BatchLoop,
    BatchSymbol,
    KernelSymbol,
    LaunchLabel,
    Role,
    ScalarSites,
    Storage,
    TableName,
    VariableSymbol,
)
from wholeprog.image.wplan_differences import best_order, packed_differences, unpacked_differences
from wholeprog.plan.declarations import ScalarBound, ScalarDeclaration, Terms
from wholeprog.plan.parameters import PART_SIZES
from wholeprog.regions.kernel import Parameter, Resources, SourceLine

Fields = dict[str, Any]

_PLAIN = (
    "dispatch",
    "region_alignment",
    "compute_class",
    "spa_version",
    "semaphore_bytes",
    "local_bytes",
    "passes",
)
_KERNEL_PLAIN = ("name", "offset", "size")
_RESOURCES = ("registers", "barriers", "static_shared", "stack")
_POINTER_CODES = {None: layout.UNKNOWN, False: layout.NOT_POINTER, True: layout.POINTER}


def description_fields(description: Description) -> Fields:
    return {
        **{name: getattr(description, name) for name in _PLAIN},
        "target": description.target.name,
        "anchors": description.anchors,
        "recipes": [recipe_fields(recipe, smooth=True) for recipe in description.recipes],
        "label_recipe": recipe_fields(description.label_recipe),
        "labels": [label._asdict() for label in description.labels],
        "kernels": [_kernel_fields(kernel) for kernel in description.kernels],
        "batches": [_batch_fields(batch) for batch in description.batches],
        "storages": [_storage_fields(storage) for storage in description.storages],
        "variables": [{**vars(each), "dtype": _dtype_text(each.dtype)} for each in description.variables],
        "scalars": [{"name": each.name, "dtype": _dtype_text(each.dtype)} for each in description.scalars],
        "bounds": [{**vars(each), "terms": _terms_fields(each.terms)} for each in description.bounds],
        "anchored_sites": [
            {**vars(each), "sites": sites_fields(each.sites)} for each in description.anchored_sites
        ],
        "scalar_sites": [
            {**vars(each), "sites": sites_fields(each.sites), "terms": _terms_fields(each.terms)}
            for each in description.scalar_sites
        ],
    }


def description_from(fields: Any, contents: memoryview) -> Description:
    storages = []
    for each in fields.storages:
        pointers = tuple((pointer.offset, pointer.anchor) for pointer in each.pointers)
        dtype = checked_dtype(_dtype(each.dtype), f"buffer {each.name!r}")
        storages.append(
            Storage(
                each.name,
                Role(each.role),
                each.address,
                dtype,
                tuple(each.shape),
                contents[: each.contents],
                pointers,
                each.bank or None,
            )
        )
        if each.contents > len(contents):
            raise ValueError(f"the contents of {each.name!r} run past the end of the file")
        contents = contents[each.contents :]
    if len(contents):
        raise ValueError(f"its last {len(contents)} bytes belong to no buffer")
    return Description(
        **{name: fields[name] for name in _PLAIN},
        target=find_target(fields.target),
        anchors=tuple(fields.anchors),
        recipes=tuple(map(recipe_from, fields.recipes)),
        label_recipe=recipe_from(fields.label_recipe),
        labels=tuple(LaunchLabel(each.source, each.region, each.kernel) for each in fields.labels),
        kernels=tuple(map(_kernel, fields.kernels)),
        batches=tuple(map(_batch, fields.batches)),
        storages=tuple(storages),
        variables=tuple(
            VariableSymbol(each.name, each.storage, each.offset, each.size, _dtype(each.dtype))
            for each in fields.variables
        ),
        scalars=tuple(ScalarDeclaration(each.name, _dtype(each.dtype)) for each in fields.scalars),
        bounds=tuple(
            ScalarBound(_terms(each.terms), each.least, each.most, each.reason) for each in fields.bounds
        ),
        anchored_sites=tuple(
            AnchoredSites(
                TableName(each.table), sites_from(each.sites), each.size, each.anchor, each.shift, each.scale
            )
            for each in fields.anchored_sites
        ),
        scalar_sites=tuple(
            ScalarSites(TableName(each.table), sites_from(each.sites), each.size, _terms(each.terms))
            for each in fields.scalar_sites
        ),
    )


def sites_fields(sites: Sites) -> Fields:
    dims = [{"count": count, "stride": stride} for count, stride in sites.dims]
    return {"gaps": np.diff(sites.starts, prepend=0).astype("<i8").tobytes(), "dims": dims}


def sites_from(fields: Any) -> Sites:
    return Sites(
        np.cumsum(np.frombuffer(fields.gaps, "<i8")), tuple((dim["count"], dim.stride) for dim in fields.dims)
    )


def recipe_fields(recipe: Recipe, *, smooth: bool = False) -> list[Fields]:
    """With `smooth`, a long table is kept as differences where those are smaller."""
    return [_block_fields(block, smooth) for block in recipe.blocks]


def _block_fields(block: Block, smooth: bool) -> Fields:
    rest: Fields
    match block:
        case Literal():
            kind, rest = layout.LITERAL, {"data": block.data.tobytes()}
        case Zeros():
            kind, rest = layout.ZEROS, {}
        case Repeated():
            edits = [_edit_fields(edit, smooth) for edit in block.edits]
            kind, rest = (
                layout.REPEATED,
                {"count": block.count, "record": recipe_fields(block.record, smooth=smooth), "edits": edits},
            )
        case Excerpt():
            kind, rest = (
                layout.EXCERPT,
                {"start": block.start, "whole": recipe_fields(block.whole, smooth=smooth)},
            )
    return {"kind": kind, "size": block.size, "rest": rest}


def recipe_from(blocks: Any) -> Recipe:
    return Recipe([_block(fields) for fields in blocks])


def _block(fields: Any) -> Block:
    rest = fields.rest
    block: Block
    match fields.kind:
        case layout.LITERAL:
            block = literal(rest.data)
        case layout.REPEATED:
            block = Repeated(rest["count"], recipe_from(rest.record), tuple(map(_edit, rest.edits)))
        case layout.EXCERPT:
            block = Excerpt(recipe_from(rest.whole), rest.start, fields.size)
        case _:
            block = Zeros(fields.size)
    if block.size != fields.size:
        raise ValueError(f"a recipe block states {fields.size} bytes and gives {block.size}")
    return block


def _edit_fields(edit: Edit, smooth: bool) -> Fields:
    rest: Fields
    match edit:
        case Delta():
            kind, rest = (
                layout.DELTA,
                {"deltas": edit.deltas.tobytes(), "divisor": edit.divisor, "modulus": edit.modulus},
            )
        case Shift():
            kind, rest = layout.SHIFT, {"amount": edit.amount % (1 << 64)}
        case Frames() | SomeFrames():
            rows = edit.rows.astype(f"<u{edit.size}")
            kind, rest = layout.FRAMES, {"columns": rows.shape[1], "rows": rows.tobytes()}
            if isinstance(edit, SomeFrames):
                kind, rest["passes"] = layout.SOME_FRAMES, edit.passes.astype("<i8").tobytes()
            elif smooth and (order := best_order(rows)):
                kind, rest = (
                    layout.SMOOTH_FRAMES,
                    rest | {"order": order, "rows": packed_differences(rows, order)},
                )
    return {"kind": kind, "size": edit.size, "sites": sites_fields(edit.sites), "rest": rest}


def _edit(fields: Any) -> Edit:
    sites, size, rest = sites_from(fields.sites), fields.size, fields.rest
    if size not in PART_SIZES:
        raise ValueError(f"a recipe edits words of {size} bytes")
    match fields.kind:
        case layout.DELTA:
            return Delta(sites, size, np.frombuffer(rest.deltas, np.uint64), rest.divisor, rest.modulus)
        case layout.FRAMES | layout.SOME_FRAMES:
            rows = np.frombuffer(rest.rows, f"<u{size}").astype(np.uint64).reshape(-1, rest.columns)
            return frames(sites, size, rows, np.frombuffer(rest.passes, "<i8") if "passes" in rest else None)
        case layout.SMOOTH_FRAMES:
            return Frames(
                sites, size, unpacked_differences(rest.rows, size, rest.columns, rest.order).astype(np.uint64)
            )
    return Shift(sites, size, rest.amount)


def _kernel_fields(kernel: KernelSymbol) -> Fields:
    parameters = [
        {
            **vars(each),
            "name": each.name or "",
            "dtype": _dtype_text(each.dtype),
            "pointer": _POINTER_CODES[each.pointer],
        }
        for each in kernel.parameters
    ]
    lines = [{**asdict(line), "file": line.file.encode(errors="replace").decode()} for line in kernel.lines]
    branches = [{"offset": offset, "targets": targets} for offset, targets in kernel.branch_targets]
    return {
        **vars(kernel),
        **vars(kernel.resources),
        "parameters": parameters,
        "lines": lines,
        "branch_targets": branches,
    }


def _kernel(fields: Any) -> KernelSymbol:
    pointer = {code: value for value, code in _POINTER_CODES.items()}
    return KernelSymbol(
        **{name: fields[name] for name in _KERNEL_PLAIN},
        resources=Resources(**{name: fields[name] for name in _RESOURCES}),
        parameters=tuple(
            Parameter(
                each.offset, each.size, each.name or None, _dtype(each.dtype), pointer.get(each.pointer)
            )
            for each in fields.parameters
        ),
        lines=tuple(SourceLine(each.offset, each.file, each.line) for each in fields.lines),
        storages=tuple(fields.storages),
        branch_targets=tuple((each.offset, tuple(each.targets)) for each in fields.branch_targets),
    )


def _batch_fields(batch: BatchSymbol) -> Fields:
    return {
        **vars(batch),
        "references": [{"start": each.start, "stop": each.stop} for each in batch.references],
        "profiled": batch.profile is not None,
        "loops": [loop._asdict() for loop in batch.loops],
    }


def _batch(fields: Any) -> BatchSymbol:
    references = tuple(range(each.start, each.stop) for each in fields.references)
    loops = tuple(BatchLoop(*(loop[name] for name in BatchLoop._fields)) for loop in fields.loops)
    return BatchSymbol(fields.name, fields.entry, fields.semaphore, references, fields.profile, loops)


def _storage_fields(storage: Storage) -> Fields:
    pointers = [{"offset": offset, "anchor": anchor} for offset, anchor in storage.pointers]
    return {
        **vars(storage),
        "bank": storage.bank or 0,
        "dtype": _dtype_text(storage.dtype),
        "contents": len(storage.contents),
        "pointers": pointers,
    }


def _terms_fields(terms: Terms) -> list[Fields]:
    return [{"name": name, "factor": factor} for name, factor in terms]


def _terms(fields: Any) -> Terms:
    return tuple((term.name, term.factor) for term in fields)


def _dtype_text(dtype: DType | None) -> str:
    """Nothing for None, a name such as "float32", or JSON for a struct."""
    if dtype is None:
        return ""
    return dtype.name if dtype.names is None else json.dumps(_struct_json(dtype))


def _struct_json(dtype: DType) -> Any:
    if dtype.names is None:
        return dtype.name
    fields: Any = dtype.fields
    members = [
        [name, fields[name][1], _struct_json(dtype[name].base), dtype[name].shape] for name in dtype.names
    ]
    return {"size": dtype.itemsize, "fields": members}


def _dtype(text: str) -> DType | None:
    try:
        return _from_json(json.loads(text) if text.startswith("{") else text) if text else None
    except (TypeError, KeyError) as error:
        raise ValueError(f"{text!r} is no dtype") from error


def _from_json(described: Any) -> DType:
    if isinstance(described, str) and described.isidentifier():
        return checked_dtype(described, "a symbol")
    names, offsets, types, shapes = zip(*described["fields"], strict=True)
    formats = [(_from_json(each), tuple(shape)) for each, shape in zip(types, shapes, strict=True)]
    return np.dtype({"names": names, "offsets": offsets, "formats": formats, "itemsize": described["size"]})
