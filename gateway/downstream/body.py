"""Reading a request's body, within the limits for one and for all together."""

from starlette.types import Receive

from gateway.downstream.request import Request
from gateway.failures import Refusal


class CallerLeft(Exception):
    """The connection closed before the whole body had come."""


class Body:
    """Counts against the budget until it is released."""

    def __init__(self, budget: "BodyBudget") -> None:
        self._budget = budget
        self._size = 0
        self.data = b""

    async def read(self, request: Request, receive: Receive) -> None:
        if not request.declares_body:
            return
        budget = self._budget
        budget.check(int(request.header(b"content-length") or 0))
        parts = []
        more = True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise CallerLeft
            part, more = message["body"], message["more_body"]
            parts.append(part)
            budget.check(self._size + len(part), already_held=self._size)
            self._size += len(part)
            budget.held += len(part)
        self.data = b"".join(parts)

    def release(self) -> None:
        self._budget.held -= self._size
        self._size, self.data = 0, b""


class BodyBudget:
    """Only bytes that have arrived are counted, so a mere Content-Length reserves nothing."""

    def __init__(self, max_request_bytes: int, max_buffered_bytes: int | None) -> None:
        self.max_request_bytes = max_request_bytes
        self._max_buffered_bytes = max_buffered_bytes or max(512 * 1024 * 1024, 2 * max_request_bytes)
        self.held = 0

    def check(self, size: int, already_held: int = 0) -> None:
        if size > self.max_request_bytes:
            raise too_large(self.max_request_bytes)
        if self.held - already_held + size > self._max_buffered_bytes:
            message = "The gateway is holding too many request bodies (max_buffered_bytes). Try again."
            raise Refusal(503, "overloaded", message, retry_after=1)


def too_large(limit: int, what: str = "request body") -> Refusal:
    return Refusal(413, "request_too_large", f"The {what} is over {limit} bytes (max_request_bytes).")
