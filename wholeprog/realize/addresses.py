"""Gives every table and buffer an address, round those that the layout fixes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from wholeprog.device import USER_ADDRESSES
from wholeprog.encoding.targets import (
    ADDRESS_LIMIT,
    LOCAL_WINDOW,
    LOCAL_WINDOW_BYTES,
    SHARED_WINDOW,
    SHARED_WINDOW_BYTES,
    round_up,
)
from wholeprog.errors import PlanError

HUGE_PAGE = 2 << 20
GUARD_BYTES = 1 << 20  # left unmapped after everything that we place
LEAST_GUARD_BYTES = 256  # what a layout must leave after a buffer
DATA_ADDRESS_LIMIT = 1 << 49


@dataclass(frozen=True)
class Claim:
    """`size` bytes, with a `guard` after them, that end by `limit`. No `address` leaves the choice to us."""

    what: str
    size: int
    address: int | None = None
    guard: int = 0
    limit: int = ADDRESS_LIMIT


_WINDOWS = (
    Claim("the local window", LOCAL_WINDOW_BYTES, LOCAL_WINDOW, limit=DATA_ADDRESS_LIMIT),
    Claim("the shared window", SHARED_WINDOW_BYTES, SHARED_WINDOW, limit=DATA_ADDRESS_LIMIT),
)


def choose_addresses(claims: Sequence[Claim]) -> list[int]:
    fixed = [(claim.address, claim) for claim in (*claims, *_WINDOWS) if claim.address is not None]
    fixed.sort(key=lambda pair: pair[0])
    _check_fixed(fixed)
    addresses, free, passed = [], USER_ADDRESSES.start, 0
    for claim in claims:
        if claim.address is not None:
            addresses.append(claim.address)
            continue
        while fixed[passed][0] < _next_free(free, claim) and free < USER_ADDRESSES.stop:
            free, passed = max(free, _next_free(*fixed[passed])), min(passed + 1, len(fixed) - 1)
        if free + claim.size > USER_ADDRESSES.stop:
            raise PlanError(
                f"{claim.what} ({claim.size:,} bytes) does not fit below {USER_ADDRESSES.stop:#x}"
            )
        addresses.append(free)
        free = _next_free(free, claim)
    return addresses


def _next_free(address: int, claim: Claim) -> int:
    return round_up(address + claim.size + GUARD_BYTES, HUGE_PAGE)


def _check_fixed(fixed: Sequence[tuple[int, Claim]]) -> None:
    for address, claim in fixed:
        if address + claim.size > claim.limit:
            raise PlanError(
                f"{claim.what} ends at {address + claim.size:#x}, and must end by {claim.limit:#x}"
            )
    occupied = [(address, claim) for address, claim in fixed if claim.size + claim.guard]
    for (address, claim), (following, other) in pairwise(occupied):
        if address + claim.size + claim.guard > following:
            guard = f" and the {claim.guard}-byte guard after it" if address + claim.size <= following else ""
            raise PlanError(
                f"{other.what} at {following:#x} overlaps {claim.what} "
                f"({address:#x} to {address + claim.size:#x}){guard}"
            )
