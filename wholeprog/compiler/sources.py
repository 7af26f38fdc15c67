"""Source files as people save them, with the local headers that they include."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from wholeprog.errors import FileError
from wholeprog.files import user_path

# Other 8-bit encodings pass as Windows' Latin-1, which garbles only their comments.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Joining files leaves their byte-order marks at the starts of lines. The second is one read as Latin-1.
_BYTE_ORDER_MARKS = re.compile("(?m)^(\ufeff|\xef\xbb\xbf)+")

_INCLUDE = re.compile(
    r"""(?mx) ( (?: ^ | \*/ ) [ \t]* \# [ \t]* include [ \t]* | \b__has_include [ \t]* \( [ \t]* )
              (?: "([^"\n]+)" | <([^>\n]+)> )"""
)
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_ANY_INCLUDE = re.compile(r"(?:#|%:)\s*(?:include|embed|import)|\b__has_include\w*\s*\(")


def read_file(path: Path) -> bytes:
    try:
        path = user_path(path)
        if path.is_char_device():
            raise FileError(f"cannot read {str(path)!r}: it is a device, not a file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {str(path)[:200]!r}: {getattr(error, 'strerror', error)}") from error


def decode(data: bytes, name: str) -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32, or else from Windows' Latin-1."""
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    return clean(data.decode(encoding or "utf-8", errors="replace"), name)


def clean(text: str, name: str) -> str:
    """Text with plain line ends, and without what editors and C strings put at its ends."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")
    if "\0" in text:
        raise FileError(f"{name} is not text, a cubin or a fatbin: it holds a zero byte")
    return _BYTE_ORDER_MARKS.sub("", text)


def without_comments(text: str) -> str:
    """C++ or PTX with a space for each comment and string."""
    return _COMMENT_OR_STRING.sub(" ", text)


@dataclass(frozen=True)
class Sources:
    """All the user's text that a compilation reads.

    Attributes:
        headers: by absolute path. Each #include of one has been rewritten to that path, so that the compiler
            takes it from here and not from a file that it may be unable to decode.
        folders: where the compiler has to look for itself. There are none unless an #include is one that only
            it can follow, such as one that names its file through a macro.
    """

    name: str
    text: str
    headers: dict[str, str]
    folders: tuple[Path, ...] = ()

    @property
    def texts(self) -> list[str]:
        return [self.text, *self.headers.values()]

    @property
    def files(self) -> dict[str, str]:
        """The headers and the source itself."""
        return {**self.headers, self.name: self.text}

    def renamed(self, names: Mapping[str, str]) -> dict[str, str]:
        """`files`, with each #include of a header changed to that header's new name."""

        def replacement(include: re.Match[str]) -> str:
            return f'{include[1]}"{names[include[2]]}"' if include[2] in self.headers else include[0]

        return {name: _INCLUDE.sub(replacement, text) for name, text in self.files.items()}

    def outside_headers(self) -> set[str]:
        """What is included by a literal name, and is not one of the user's files."""
        found = (include[2] or include[3] for text in self.texts for include in _INCLUDE.finditer(text))
        return set(found) - self.headers.keys()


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
    if all(map(_includes_are_literal, (text, *headers.values()))):
        return Sources(name, text, headers)
    return Sources(name, text, headers, (folder, *search))


def _locate(spelled: str, folders: Sequence[Path]) -> Path | None:
    spelled = spelled.replace("\\", "/")
    for path in [Path(spelled)] if os.path.isabs(spelled) else [folder / spelled for folder in folders]:
        if os.path.isfile(path):
            return path.parent.resolve() / path.name
    return None


def _includes_are_literal(text: str) -> bool:
    others = _INCLUDE.sub(lambda include: "*/" * include[0].startswith("*/"), text)
    return not _ANY_INCLUDE.search(without_comments(others.replace("\\\n", "")))


def printable(path: Path) -> str:
    """A path as UTF-8 text that can stand between an #include's quotes."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    return re.sub(r'["\\\n]', lambda character: f"%{ord(character[0]):02X}", text)
