"""The table of the functions that we answer.

Each has CUDA's name, and takes the caller and then CUDA's arguments. Returning None means cudaSuccess.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

_Answer = TypeVar("_Answer", bound=Callable[..., int | None])


@dataclass(frozen=True)
class ApiCall:
    """A function of the API. One that `needs_device` fails after a fault, and inside a host function."""

    name: str
    answer: Callable[..., int | None]
    arguments: struct.Struct
    needs_device: bool


CALLS: list[ApiCall] = []


def _register(answer: Callable[..., Any], needs_device: bool) -> None:
    hints = get_type_hints(answer, include_extras=True)
    kinds = [kind for name, kind in hints.items() if name not in ("caller", "return")]
    formats = ["Q" if kind is int else kind.__metadata__[0] for kind in kinds]
    CALLS.append(ApiCall(answer.__name__, answer, struct.Struct("=" + "".join(formats)), needs_device))


def call(answer: _Answer) -> _Answer:
    _register(answer, True)
    return answer


def call_without_device(answer: _Answer) -> _Answer:
    _register(answer, False)
    return answer
