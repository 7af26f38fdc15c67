"""Names for parts of a recording, which its launches carry into profiles, listings and faults."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from wholeprog.validation import checked_identity

_current: ContextVar[str | None] = ContextVar("name", default=None)


def named(name: str) -> AbstractContextManager[None]:
    """What is recorded inside `with named("attention"):` is launched under that name. Names nest with "/"."""
    name, outer = checked_identity(name, "named"), current_name()
    return recording_as(f"{outer}/{name}" if outer else name)


def current_name() -> str | None:
    return _current.get()


@contextmanager
def recording_as(name: str | None) -> Iterator[None]:
    token = _current.set(name)
    try:
        yield
    finally:
        _current.reset(token)
