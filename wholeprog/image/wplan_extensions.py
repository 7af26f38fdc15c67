"""The optional parts of a .wplan file, from version 2 on: one row for each.

To store a new fact, give it a default in `Description` or one of its records, and add a row here. A file
holds only the extensions that its image needs, and one that the reader does not know is refused by name.
A released extension never changes: a new form of it gets a new name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from construct import Struct, Terminated, VarInt

from wholeprog.errors import FileError
from wholeprog.image.description import Description
from wholeprog.image.symbols import Residency
from wholeprog.image.wplan_layout import BLOB, TEXT, list_of
from wholeprog.image.wplan_steps import STEPS, steps_fields, with_steps


@dataclass(frozen=True)
class Extension:
    """How one optional fact of a description is stored.

    Attributes:
        layout: the construct layout of its bytes.
        write: gives the fields to build. Where they are empty or None, the file leaves the extension out.
        read: gives the description with the parsed fields added. It raises ValueError if they are malformed.
    """

    layout: Any
    write: Callable[[Description], Any]
    read: Callable[[Description, Any], Description]


def _with_storages(description: Description, name: str, values: dict[int, Any]) -> Description:
    storages = list(description.storages)
    for number, value in values.items():
        if number >= len(storages):
            raise ValueError(f"an extension names storage {number}, which is missing")
        storages[number] = replace(storages[number], **{name: value})
    return replace(description, storages=tuple(storages))


def _storage_flag(name: str) -> Extension:
    """The numbers of the storages for which a flag is set."""
    return Extension(
        list_of(VarInt),
        lambda description: [at for at, each in enumerate(description.storages) if getattr(each, name)],
        lambda description, numbers: _with_storages(description, name, dict.fromkeys(numbers, True)),
    )


def _inlined_call_fields(description: Description) -> list[dict[str, Any]]:
    return [
        {
            "kernel": kernel,
            "entry": entry,
            "calls": [{"file": file, "line": at} for file, at in line.inlined_at],
        }
        for kernel, symbol in enumerate(description.kernels)
        for entry, line in enumerate(symbol.lines)
        if line.inlined_at
    ]


def _with_inlined_calls(description: Description, stored: Any) -> Description:
    chains = {(each.kernel, each.entry): tuple((c.file, c.line) for c in each.calls) for each in stored}
    kernels = tuple(
        replace(
            symbol,
            lines=tuple(
                replace(line, inlined_at=chains.get((kernel, entry), ()))
                for entry, line in enumerate(symbol.lines)
            ),
        )
        for kernel, symbol in enumerate(description.kernels)
    )
    return replace(description, kernels=kernels)


_CALLS = list_of(Struct("file" / TEXT, "line" / VarInt))
EXTENSIONS = {
    "fills": Extension(
        list_of(Struct("storage" / VarInt, "element" / BLOB)),
        lambda description: [
            {"storage": at, "element": each.fill} for at, each in enumerate(description.storages) if each.fill
        ],
        lambda description, fills: _with_storages(
            description, "fill", {each.storage: each.element for each in fills}
        ),
    ),
    "pinned": _storage_flag("pinned"),
    "host reads": _storage_flag("host_reads"),
    "inlined calls": Extension(
        list_of(Struct("kernel" / VarInt, "entry" / VarInt, "calls" / _CALLS)),
        _inlined_call_fields,
        _with_inlined_calls,
    ),
    "residency": Extension(
        Struct("source" / TEXT, "blocks" / VarInt, "blocks_per_sm" / VarInt),
        lambda description: description.residency and description.residency._asdict(),
        lambda description, fields: replace(
            description, residency=Residency(fields.source, fields.blocks, fields.blocks_per_sm)
        ),
    ),
    "steps": Extension(STEPS, steps_fields, with_steps),
}


def extension_fields(description: Description) -> list[dict[str, Any]]:
    written = ((name, each.layout, each.write(description)) for name, each in EXTENSIONS.items())
    return [{"name": name, "data": layout.build(fields)} for name, layout, fields in written if fields]


def with_extensions(description: Description, stored: Iterable[Any]) -> Description:
    for each in stored:
        if each.name not in EXTENSIONS:
            raise FileError(f"it needs the extension {each.name!r:.80}, which comes from a newer release")
        extension = EXTENSIONS[each.name]
        fields = Struct("fields" / extension.layout, Terminated).parse(each.data).fields
        description = extension.read(description, fields)
    return description
