"""Digests of every layout that has been checked against NVIDIA's definitions, so that any clone guards them.

    python -m tests.layouts.digests [HEADER ...] [--checked-by-hand NAME]

records the layouts that are new or have changed, but only those that agree with the vendor's. It looks them
up in tinygrad's generated tables, and in any class headers that it is given, such as open-gpu-doc's
classes/compute/clcbc0.h. The headers themselves stay out of the repository.
"""

import argparse
import ctypes
import hashlib
import importlib
import re
import sys
from collections import defaultdict
from pathlib import Path

from tests.driver.model.facts import RELEASES
from wholeprog.driver import abi, constants
from wholeprog.driver.cstruct import CStruct
from wholeprog.driver.rm import choose_layouts
from wholeprog.encoding import gpfifo, methods
from wholeprog.encoding.targets import TARGETS
from wholeprog.qmd import descriptor
from wholeprog.qmd.versions import qmd_version

RECORD = Path(__file__).with_suffix(".txt")
TINYGRAD_BRANCHES = (570, 580, 610)
# The classes from Ampere on. Their methods agree, except that address fields have grown.
CLASS_PREFIX = re.compile(r"NV(?:C[5-9A]6F|C[6-9B-E]C0)_(\w+)")
DRIVER_ENUMS = (
    constants.Escape, constants.UvmCall, constants.Class, constants.RmControl, constants.Query,
    constants.RmStatus,
)  # fmt: skip
# What the vendor's name for each member starts with.
FIELD_ENUMS = {
    methods.HeaderKind: "DMA_SEC_OP_",
    methods.SemaphoreOperation: "SEM_EXECUTE_OPERATION_",
    methods.PcasAction: "SEND_SIGNALING_PCAS2_B_PCAS_ACTION_",
    descriptor.DependentAction: "QMDV03_00_DEPENDENT_QMD0_ACTION_",
    descriptor.ReleaseSize: "QMDV03_00_RELEASE0_STRUCTURE_SIZE_",
}


def ranges(layout):
    return {name: (field.low + field.width - 1, field.low) for name, field in layout.fields.items()}


def structs(release):
    candidates = [*vars(abi).values(), *vars(choose_layouts(release, None)).values()]
    return {struct.name: struct for struct in candidates if isinstance(struct, CStruct)}


def extents(struct):
    """Each field's offset and size, from the construct layout itself."""
    found, offset = {"(total)": (0, struct.size)}, 0
    for member in struct.layout.subcon.subcons:
        if member.name:
            found[member.name] = (offset, member.sizeof())
        offset += member.sizeof()
    return found


def tinygrad(branch):
    return importlib.import_module(f"tinygrad.runtime.autogen.nv_{branch}")


def layouts():
    """Every layout of ours by name. Each maps the vendor's names of its parts to their numbers."""
    found = defaultdict(dict)
    for version in {qmd_version(target) for target in TARGETS.values()}:
        prefix = f"QMDV{version.major:02}_00_"
        found[f"qmd {version.major}"] = {prefix + name: at for name, at in ranges(version.layout).items()}
    for method in methods.METHODS.values():
        fields = {f"{method.name}_{name}": at for name, at in ranges(method.layout).items()}
        found[f"method {method.name}"] = {method.name: method.offset, **fields}
    found["word HEADER"] = {f"DMA_{name}": at for name, at in ranges(methods.HEADER).items()}
    for name, (high, low) in ranges(gpfifo.ENTRY).items():
        found["word GP_ENTRY"][f"GP_ENTRY{low // 32}_{name}"] = (high % 32, low % 32)
    for enum in (*DRIVER_ENUMS, *FIELD_ENUMS):
        found[f"enum {enum.__name__}"] = {FIELD_ENUMS.get(enum, "") + each.name: each.value for each in enum}
    for release in (*RELEASES, *(f"{branch}.99" for branch in TINYGRAD_BRANCHES)):
        for name, struct in structs(release).items():
            found[f"struct {name}"][f"{name} in {release}"] = tuple(extents(struct).items())
    return dict(found)


def digest(layout):
    return hashlib.sha256(repr(sorted(layout.items())).encode()).hexdigest()[:16]


def recorded():
    lines = [line for line in RECORD.read_text().splitlines() if not line.startswith("#")]
    return {name: value for value, name in (line.split(maxsplit=1) for line in lines)}


def header_definitions(text):
    """The numbers and bit ranges that a header defines. An indexed range gives its first eight."""
    for name, body in re.findall(r"^#define (\w+(?:\(i\))?) +(\S+)", text, re.MULTILINE):
        if match := re.fullmatch(r"\(?(0x[0-9a-fA-F]+)\)?", body):
            yield name, int(match[1], 16)
        elif match := re.fullmatch(r"(?:MW\()?(\d+):(\d+)\)?", body):
            yield name, (int(match[1]), int(match[2]))
        elif match := re.fullmatch(r"MW\(\((\d+)\+\(i\)\*(\d+)\):\((\d+)\+\(i\)\*\2\)\)", body):
            high, stride, low = map(int, match.groups())
            yield from ((f"{name[:-3]}_{i}", (high + i * stride, low + i * stride)) for i in range(8))


def vendor_definitions(headers=()):
    """By the names that `layouts` uses. Where classes differ, the widest range stands."""
    pairs = [pair for text in headers for pair in header_definitions(text)]
    pairs += [pair for pair in vars(tinygrad(610)).items() if isinstance(pair[1], int | tuple)]
    found = {}
    for name, value in pairs:
        short = match[1] if (match := CLASS_PREFIX.fullmatch(name)) else name
        found[short] = max(value, found[short]) if type(found.get(short)) is type(value) else value
    for branch in TINYGRAD_BRANCHES:
        for name in structs(f"{branch}.99"):
            if theirs := getattr(tinygrad(branch), name, None):
                fields = [(field, (at, ctypes.sizeof(kind))) for field, kind, at in theirs._real_fields_]
                found[f"{name} in {branch}.99"] = (("(total)", (0, theirs.SIZE)), *fields)
    return found


def objections(layout, vendor):
    """Of a struct, only the releases that tinygrad has tables for can be looked up."""
    for part, value in layout.items():
        if (" in " not in part or part.endswith(".99")) and vendor.get(part) != value:
            yield f"{part} is {value}, and the vendor's is {vendor.get(part, 'not in these sources')}"


def record(headers=(), checked_by_hand=()):
    """Bring the record up to date. Returns why the layouts that it left as they were cannot be recorded."""
    vendor, old, new, problems = vendor_definitions(headers), recorded(), {}, []
    for name, layout in sorted(layouts().items()):
        settled = old.get(name) == digest(layout) or name.partition(" ")[2] in checked_by_hand
        found = [] if settled else list(objections(layout, vendor))
        problems += found
        if not found or name in old:
            new[name] = old[name] if found else digest(layout)
    heading = "# Layouts that agree with NVIDIA's. Written by `python -m tests.layouts.digests`.\n"
    RECORD.write_text(heading + "".join(f"{value} {name}\n" for name, value in new.items()))
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("headers", nargs="*", type=Path)
    parser.add_argument("--checked-by-hand", action="append", default=[], metavar="NAME")
    options = parser.parse_args()
    texts = [path.read_text(errors="replace") for path in options.headers]
    sys.exit("\n".join(record(texts, options.checked_by_hand)) or None)
