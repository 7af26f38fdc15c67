"""An image's four tables as text that names every field, and from which the same bytes can be rebuilt.

Each table starts with `== NAME, N bytes`, and each record in it with `-- WHAT at OFFSET`. A field's line has
its offset in the record (and `.BIT` where it does not start a byte), its name, and its little-endian value.
A method's line also has the header word before it. Whatever is not listed is zero, and `;` starts a comment.
"""

import re

from tests.support.images import TABLES, tables_of
from wholeprog.image.dump import Dump
from wholeprog.qmd.versions import qmd_version

_FIELD = re.compile(r" +(\w+)(?:\.(\d))? .*? = (0x\w+)(?: after header (0x\w+))?")


def write_golden(path, image):
    text = golden_text(image)
    assert tables_from(text) == tables_of(image), f"{path} would leave some bytes unaccounted for"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def read_golden(path):
    return tables_from(path.read_text(encoding="utf-8"))


def tables_from(text):
    tables = {}
    for line in text.splitlines():
        if heading := re.fullmatch(r"== (\w+), (\d+) bytes", line):
            table = tables[heading[1]] = bytearray(int(heading[2]))
        elif line.startswith("--"):
            record = int(line.split()[-1], 16)
        elif line:
            offset, bit, value, header = _FIELD.match(line).groups()
            _set_bits(table, record + int(offset, 16), int(value, 16) << int(bit or 0))
            _set_bits(table, record + int(offset, 16) - 4, int(header or "0", 16))
    return tuple(bytes(tables[name]) for name in TABLES)


def _set_bits(table, offset, value):
    for at, byte in enumerate(value.to_bytes((value.bit_length() + 7) // 8, "little"), offset):
        table[at] |= byte


def golden_text(image):
    dump, records = Dump(image), {name: [] for name in TABLES}
    for table, what, offset, lines in (*_code(dump), *_launches(dump), *_batches(dump)):
        records[table].append((offset, [f"-- {what} at {offset:#x}", *lines]))
    paragraphs = []
    for name, data in zip(TABLES, tables_of(image), strict=True):
        lines = [line for _, record in sorted(records[name]) for line in record]
        paragraphs.append("\n".join([f"== {name}, {len(data)} bytes", *lines]))
    return "\n\n".join(paragraphs) + "\n"


def _line(entry, bit=0, header=None):
    place = f"{entry.offset:04x}" + f".{bit}" * bool(bit)
    after = "" if header is None else f" after header {header:#x}"
    return f"  {place:6} {entry.name} = {entry.value:#x}{after}" + f" ; {entry.meaning}" * bool(entry.meaning)


def _code(dump):
    for kernel in dump.image.description.kernels:
        entries = (dump.instruction(kernel, offset) for offset in range(0, kernel.size, 16))
        yield "program", f"kernel {kernel.name}", kernel.offset, [_line(each) for each in entries]


def _launches(dump):
    version = qmd_version(dump.image.target)
    for ordinal in range(dump.image.launch_count):
        launch = f"launch {ordinal} ({dump.image.description.label_of(ordinal).source})"
        fields = [_line(each, version.layout[each.name].low % 8) for each in dump.qmd(ordinal) if each.value]
        yield "qmd", f"QMD of {launch}", ordinal * version.slot, fields
        table, offset, _ = dump.block_place(ordinal)
        members = [_line(each) for each in dump.block(ordinal) if each.value]
        yield table.name.lower(), f"bank 0 of {launch}", offset, members


def _batches(dump):
    description = dump.image.description
    for number in range(description.batch_count):
        for index, *_ in dump.segments_of(number):
            address, size = dump.segment_place(index)
            entry = dump.image.gpfifo.cast("Q")[index]
            yield (
                "gpfifo",
                f"entry {index}",
                8 * index,
                [f"  0000   segment = {entry:#x} ; {size} bytes at {dump.place(address)}"],
            )
            words, lines, end = dump.segment_words(index), [], 0
            for each in dump.segment(index):
                lines.append(_line(each, header=words[each.offset // 4 - 1] if each.offset > end else None))
                end = each.offset + 4
            if lines:
                what = f"batch {number}" + f", entry {index}" * bool(description.feeds)
                yield "pushbuffer", what, address - dump.image.layout.pushbuffer_base, lines
