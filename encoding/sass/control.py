"""The control fields, bits 105-121 of every word, and which of their values are legal."""

from __future__ import annotations

import re
from functools import cache

from wholeprog.encoding.sass.bits import Memo, bits
from wholeprog.encoding.sass.instruction import MAX_STALL, SCOREBOARDS, Control
from wholeprog.errors import SassError

MAX_STALL_WITHOUT_YIELD = 11  # nvdisasm calls a longer stall, or none at all, illegal unless it yields

_STALL = bits(105, 4)
_KEEP_WARP = bits(109)
_WRITE = bits(110, 3)
_READ = bits(113, 3)
_WAIT = bits(116, SCOREBOARDS)
_NO_SCOREBOARD = 7

CONTROL_MASK = (_STALL + _KEEP_WARP + _WRITE + _READ + _WAIT).mask
REUSE_MASK = bits(122, 3).mask
CHECKED_MASK = CONTROL_MASK | REUSE_MASK

_TEXT = re.compile(r"\[B([0-][1-][2-][3-][4-][5-]):R([0-9-]):W([0-9-]):([Y-]):S([0-9]{1,2})\]")


def check_types(control: object) -> None:
    if not isinstance(control, Control):
        raise SassError(f"control fields are a Control, such as Control(stall=2, write=0), not {control!r}")
    for name in ("stall", "wait", "read", "write"):
        value = getattr(control, name)
        if not isinstance(value, int) and not (value is None and name in ("read", "write")):
            raise SassError(f"a Control's {name} is a whole number, not {value!r}")


def _encode(control: Control) -> int:
    if not 0 <= control.stall <= MAX_STALL:
        raise SassError(f"a stall of {control.stall} is outside 0 to {MAX_STALL}")
    if not control.yields and not 1 <= control.stall <= MAX_STALL_WITHOUT_YIELD:
        raise SassError(
            f"a stall of {control.stall} must yield; only 1 to {MAX_STALL_WITHOUT_YIELD} can go without"
        )
    for board in (control.read, control.write):
        if board is not None and not 0 <= board < SCOREBOARDS:
            raise SassError(f"there is no scoreboard {board}; the last is {SCOREBOARDS - 1}")
    if not 0 <= control.wait < 1 << SCOREBOARDS:
        raise SassError(f"the wait mask {control.wait:#x} names more than the {SCOREBOARDS} scoreboards")
    return (
        _STALL.put(control.stall)
        | _KEEP_WARP.put(not control.yields)
        | _WRITE.put(_NO_SCOREBOARD if control.write is None else control.write)
        | _READ.put(_NO_SCOREBOARD if control.read is None else control.read)
        | _WAIT.put(control.wait)
    )


class ControlRules:
    """What one kind of instruction allows of bits 105-124, which are legal only in some combinations.

    Attributes:
        printed: the text of the control fields, by the bits under `CHECKED_MASK`. Illegal ones raise.
    """

    def __init__(self, opcode: str, scoreboards: str, has_mark: bool) -> None:
        self._opcode, self._scoreboards, self._has_mark = opcode, scoreboards, has_mark
        self.printed: Memo[int, str] = Memo(self._print)

    def check(self, word: int) -> None:
        self.printed[word & CHECKED_MASK]

    def _print(self, word: int) -> str:
        control = DECODED_CONTROLS[word & CONTROL_MASK]
        if control.write is not None and "W" not in self._scoreboards:
            raise SassError(f"{self._opcode} cannot set a write scoreboard")
        if control.read is not None and "R" not in self._scoreboards:
            raise SassError(f"{self._opcode} cannot set a read scoreboard")
        # Bits 122-124 are reuse hints in a word that does not yield, and a mark in one that does.
        if word & REUSE_MASK and control.yields and not self._has_mark:
            raise SassError("an instruction that yields cannot have .reuse")
        if word & REUSE_MASK and self._has_mark and not (control.yields and control.stall):
            raise SassError(f"a marked {self._opcode} must yield, and stall for a cycle or more")
        return _PRINTED_CONTROLS[word & CONTROL_MASK]


control_rules = cache(ControlRules)


def _decode(word: int) -> Control:
    write, read = (
        None if board == _NO_SCOREBOARD else board for board in (_WRITE.get(word), _READ.get(word))
    )
    control = Control(_STALL.get(word), not _KEEP_WARP.get(word), write, read, _WAIT.get(word))
    _encode(control)
    return control


def _parse(text: str) -> tuple[Control, int]:
    match = _TEXT.fullmatch(text)
    if not match:
        raise SassError(f"cannot read the control fields {text}; they look like [B0-2---:R1:W3:Y:S04]")
    waits, read, write, yields, stall = match.groups()
    control = Control(
        stall=int(stall),
        yields=yields == "Y",
        write=None if write == "-" else int(write),
        read=None if read == "-" else int(read),
        wait=sum(1 << int(board) for board in waits if board != "-"),
    )
    return control, _encode(control)


DECODED_CONTROLS: Memo[int, Control] = Memo(_decode)  # by the bits under CONTROL_MASK
_PRINTED_CONTROLS: Memo[int, str] = Memo(lambda word: str(DECODED_CONTROLS[word]))
ENCODED_CONTROLS: Memo[Control, int] = Memo(_encode)
PARSED_CONTROLS: Memo[str, tuple[Control, int]] = Memo(_parse)
