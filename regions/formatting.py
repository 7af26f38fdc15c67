"""Turns the record of one printf call into its text. regions/output.py describes the record.

The record holds copies of everything, so no address from the device is ever followed. The C library formats
one number at a time, from a conversion that is put together here of parts that have been checked.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

from wholeprog.regions import output

WIDEST = 4096  # A width or precision is cut to this.

_PLAIN = re.compile(rb"[^%\0]*")
_CONVERSION = re.compile(
    r"%(?P<flags>[-+ #0]*)(?P<width>\*|\d{0,10})(?:\.(?P<precision>\*|\d{0,10}))?"
    r"(?P<length>hh?|ll?|[jqtzL]|)(?P<letter>[diouxXaAeEfFgGcspn%])",
    re.ASCII,
)


class _CutShort(Exception):
    """The record ends before its format does."""


class _Record:
    """A cursor over a record, which reads it by the rules by which the device wrote it."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._data):
            raise _CutShort
        return self._data[self._at - count : self._at]

    def plain_text(self) -> bytes:
        match = _PLAIN.match(self._data, self._at)
        assert match
        return self.take(len(match[0]))

    def argument(self) -> bytes:
        self.take(-self._at % output.RECORD_ALIGNMENT)
        return self.take(8)

    def string(self) -> bytes:
        if (end := self._data.find(b"\0", self._at)) < 0:
            raise _CutShort
        return self.take(end + 1 - self._at)[:-1]

    def conversion(self) -> tuple[str, list[bytes]]:
        """What follows a %, with its arguments: 8 bytes for each, or for a string its characters."""
        text, arguments = "%", []
        while self._data[self._at : self._at + 1] != b"\0":
            character = self.take(1)
            text += character.decode("latin-1")
            letter = character.lower().decode() if character.isalpha() else None
            if character == b"*" or (letter and letter in output.TAKE_ARGUMENTS):
                arguments.append(self.argument())
            if letter == "s":
                arguments[-1] = self.string() if any(arguments[-1]) else b"(null)"
            if character == b"%" or (letter and letter not in output.LENGTHS):
                break
        return text, arguments


def formatted(data: bytes) -> bytes | None:
    """The text of a record, or None if it is not whole."""
    record, pieces = _Record(data), []
    try:
        pieces.append(record.plain_text())
        while record.take(1) == b"%":
            pieces += _converted(*record.conversion()), record.plain_text()
        return b"".join(pieces) if record.take(1)[0] == output.RECORD_END else None
    except _CutShort:
        return None


def _converted(text: str, arguments: list[bytes]) -> bytes:
    """A conversion that C does not define is printed as it stands, and %n writes nothing."""
    if not (parts := _CONVERSION.fullmatch(text)):
        return text.encode("latin-1")
    letter, values = parts["letter"], iter(arguments)
    if letter in "%n":
        return b"%" * (letter == "%")
    width = _number(parts["width"], values)
    precision = -1 if parts["precision"] is None else _number(parts["precision"], values)
    flags, width = "".join(set(parts["flags"] + "-" * (width < 0))), min(abs(width), WIDEST)
    value = next(values)
    if letter in "cs":
        shown = value[:1] if letter == "c" else value[: precision if precision >= 0 else None]
        return shown.ljust(width) if "-" in flags else shown.rjust(width)
    length, argument = _c_argument(parts["length"], letter, value)
    room = ctypes.create_string_buffer(WIDEST + 512)  # The largest double has 309 digits before its point.
    conversion = f"%{flags}*.*{length}{letter}".encode()
    _snprintf()(room, len(room), conversion, width, min(precision, WIDEST), argument)
    return room.value


def _number(text: str, values: Iterator[bytes]) -> int:
    return int.from_bytes(next(values)[:4], "little", signed=True) if text == "*" else int(text or "0")


def _c_argument(length: str, letter: str, value: bytes) -> tuple[str, Any]:
    """The host's length modifier and argument. The device has no long double."""
    bits = int.from_bytes(value, "little")
    if letter == "p":
        return "", ctypes.c_void_p(bits)
    if letter.lower() not in output.INTEGERS:
        return "", ctypes.c_double(*struct.unpack("<d", value))
    if length and length[0].lower() in output.WIDE_LENGTHS:
        return "ll", ctypes.c_uint64(bits)
    return length, ctypes.c_uint32(bits)


@cache
def _snprintf() -> Any:
    function = ctypes.CDLL("libc.so.6").snprintf
    function.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p]
    return function
