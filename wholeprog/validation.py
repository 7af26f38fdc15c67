"""The checks that every layer makes of a user's integers and names."""

from __future__ import annotations

import operator
from typing import Any

from wholeprog.errors import PlanError


def checked_integer(
    value: Any, what: str, least: int | None = None, most: int | None = None, *, multiple: int = 1
) -> int:
    """`value` as a plain int, or an error that names it, its value and the limit."""
    try:
        number = operator.index(value)
    except (TypeError, PlanError):
        raise PlanError(f"{what} must be a constant integer, not {value!r}") from None
    if least is not None and number < least:
        raise PlanError(f"{what} is {number}, and the least allowed is {least}")
    if most is not None and number > most:
        raise PlanError(f"{what} is {number}, and the limit is {most}")
    if number % multiple:
        raise PlanError(f"{what} is {number:#x}, and must be a multiple of {multiple}")
    return number


def checked_identity(identity: Any, owner: str) -> str:
    """A name that fits one field of a manifest line."""
    if not isinstance(identity, str) or not identity:
        raise PlanError(f"the name of {owner} must be a non-empty string, not {identity!r}")
    if not identity.isprintable():
        if "\t" in identity or identity.splitlines() != [identity]:
            raise PlanError(f"the name of {owner}, {identity!r}, holds a tab or a line break")
        if any("\ud800" <= character <= "\udfff" for character in identity):
            raise PlanError(f"the name of {owner}, {identity!r}, is not valid Unicode")
    return identity
