"""How long one request's admission may wait for shared state, over all its round trips."""

from contextvars import ContextVar
from time import monotonic

ADMISSION_SECONDS = 0.25

# Each request has a task, and so a context, of its own.
_deadline: ContextVar[float] = ContextVar("admission_deadline")


def begin_admission() -> None:
    _deadline.set(monotonic() + ADMISSION_SECONDS)


def seconds_left() -> float:
    return _deadline.get() - monotonic()
