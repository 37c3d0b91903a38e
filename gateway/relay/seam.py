"""The interface between a Stream and whatever reads it. No method awaits or raises."""

from typing import NamedTuple, Protocol

from gateway.dialects.base import Dialect, HeartbeatStyle
from gateway.failures import Outcome
from gateway.headers import Headers


class Head(NamedTuple):
    status: int
    headers: Headers
    dialect: type[Dialect] | None = None
    """None for a body that is not an event stream."""
    resumable: bool = False


class Ending(NamedTuple):
    outcome: Outcome
    whole: bool
    """Whether the body may end cleanly. An upstream's 429 is whole, though not `completed`."""
    afterword: bytes = b""


class Sink(Protocol):
    """Down, towards the caller."""

    def start(self, head: Head) -> None: ...

    def write(self, data: bytes, events: int) -> None:
        """Whole events, `events` of them with data; or any part of a body that is no stream."""

    def fail(self, frame: bytes) -> None:
        """The event that tells of a failure. The upstream's last words may still follow."""

    def end(self, ending: Ending) -> None: ...


class Source(Protocol):
    """Up, towards the model."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def leave(self, outcome: Outcome) -> None:
        """The reader is gone."""

    def commit(self) -> None:
        """The reader can wait no longer for a head."""

    def heartbeat(self, style: HeartbeatStyle, ending: bytes) -> bytes:
        """What may be sent now, after a write whose last three bytes were `ending`."""

    def idle_event(self) -> bytes | None: ...
