"""Source files as people save them, with the local headers that they include."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wholeprog.errors import PlanError

# The mark of UTF-32 starts with that of UTF-16, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SAMPLE_BYTES = 512

_INCLUDE = re.compile(
    r"""(?mx) ( ^ (?:[ \t] | /\*.*?\*/)* \# [ \t]* include [ \t]* | \b__has_include [ \t]* \( [ \t]* )
              (?: "([^"\n]+)" | <([^>\n]+)> )"""
)
_ANY_INCLUDE = re.compile(r"(?m)^[ \t]*#[ \t]*(include|embed)")


def read_file(path: Path) -> bytes:
    try:
        if path.is_char_device():
            raise PlanError(f"cannot read {str(path)!r}: it is a device, not a file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise PlanError(f"cannot read {str(path)[:200]!r}: {getattr(error, 'strerror', error)}") from error


def decode(data: bytes, name: str) -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32, or else from Windows' Latin-1."""
    encoding = _encoding(data)
    try:
        return clean(data.decode(encoding), name)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise PlanError(f"{name} is not valid {encoding.upper()} text at byte {error.start:,}") from error
        return clean(data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace"), name)


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Code is mostly ASCII, so UTF-16 with no mark has a zero in most of its even or its odd bytes.
    sample = data[:_SAMPLE_BYTES]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if abs(even - odd) > len(sample) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def clean(text: str, name: str) -> str:
    """Text with plain line ends, and without what editors and C strings put at its ends."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")
    if "\0" in text:
        raise PlanError(f"{name} is not text, a cubin or a fatbin: it holds a zero byte")
    # Joining files leaves their byte-order marks at the starts of lines.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")


@dataclass(frozen=True)
class Sources:
    """All the user's text that a compilation reads.

    Attributes:
        headers: by absolute path. Each #include of one has been rewritten to that path, so that the compiler
            takes it from here and not from a file that it may be unable to decode.
        complete: False where an #include names its file through a macro, which only the compiler can follow.
    """

    name: str
    text: str
    headers: dict[str, str]
    complete: bool

    @property
    def texts(self) -> list[str]:
        return [self.text, *self.headers.values()]


def gather(name: str, text: str, folder: Path, search: Sequence[Path], preincludes: Sequence[str]) -> Sources:
    """Follow the #includes of `text`, which lies in `folder`. `search` has the folders given with -I."""
    found: list[Path] = []

    def redirect(text: str, folder: Path) -> str:
        def replacement(include: re.Match[str]) -> str:
            directive, quoted, bracketed = include.groups()
            path = _locate(quoted or bracketed, [folder, *search] if quoted else search)
            if path is None:
                return include[0]
            found.append(path)
            return f'{directive}"{printable(path)}"'

        return _INCLUDE.sub(replacement, text)

    if preincludes:
        lines = "".join(f'#include "{header}"\n' for header in preincludes)
        text = redirect(lines, Path.cwd()) + "#line 1\n" + text
    text = redirect(text, folder)
    headers: dict[str, str] = {}
    while found:
        path = found.pop()
        if printable(path) not in headers:
            headers[printable(path)] = redirect(decode(read_file(path), printable(path)), path.parent)
    complete = all(_includes_are_literal(each) for each in (text, *headers.values()))
    return Sources(name, text, headers, complete)


def _locate(spelled: str, folders: Sequence[Path]) -> Path | None:
    spelled = spelled.replace("\\", "/")
    for path in [Path(spelled)] if os.path.isabs(spelled) else [folder / spelled for folder in folders]:
        if os.path.isfile(path):
            return path.parent.resolve() / path.name
    return None


def _includes_are_literal(text: str) -> bool:
    return all(_INCLUDE.match(text, directive.start()) for directive in _ANY_INCLUDE.finditer(text))


def printable(path: Path) -> str:
    """A path as UTF-8 text that can stand between an #include's quotes."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    return re.sub(r'["\\\n]', lambda character: f"%{ord(character[0]):02X}", text)
