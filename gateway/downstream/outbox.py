"""Small writes that wait for the end of the loop's turn, and then leave in a row.

That keeps the kernel's code and ours each in the cache, and wakes a proxy on this machine once instead of for each.
"""

import asyncio
from collections.abc import Callable

# A turn with one write gains nothing by it, so after such a turn this many go out at once.
_DIRECT_WRITES = 16


class Outbox:
    __slots__ = ("_due", "_loop", "direct_writes")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: list[Callable[[], None]] = []
        self.direct_writes = 0

    def add(self, flush: Callable[[], None]) -> None:
        if not self._due:
            self._loop.call_soon(self._flush_all)
        self._due.append(flush)

    def _flush_all(self) -> None:
        due, self._due = self._due, []
        self.direct_writes = _DIRECT_WRITES if len(due) == 1 else 0
        for flush in due:
            flush()
