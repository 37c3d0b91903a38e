"""Looking inside bytes that the framer has already cut at event boundaries."""

import re

BOM = b"\xef\xbb\xbf"
CR, LF = 13, 10

_DATA_LINE = re.compile(rb"^(?:\xef\xbb\xbf)?data(?::|$)", re.MULTILINE)
_BEGINNINGS = (b"data:", b"event:", b"id:", b"retry:", b":")

carries_id = re.compile(rb"id:(?<![^\r\n\xbf]id:)").search  # The literal first, which `re` finds fastest.
is_plain_event = re.compile(rb"(?:event:.*\n)?data:.*\n\n").fullmatch
"""One data line, perhaps with a name. To be sure, also check that there is no CR."""


def _is_one_event(block: bytes) -> bool:
    """At most two lines and a blank one. A search for one byte crosses megabytes in no time."""
    if CR in block or not block.endswith(b"\n\n"):
        return False
    first, last = block.find(LF), block.rfind(LF, 0, -2)
    return first > 0 and (last < 0 or first == last < len(block) - 3)


def count_events(block: bytes) -> int:
    """How many of these whole events carry data. Comments and stray blank lines are not events."""
    if _is_one_event(block) and block.startswith(b"data:", block.rfind(LF, 0, -2) + 1):
        return 1
    if CR in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    blank_lines = block.count(b"\n\n")
    if block.endswith(b"\n\n") and block.count(b"\n\ndata:") + block.startswith(b"data:") == blank_lines:
        return blank_lines
    return sum(1 for event in block.split(b"\n\n") if b"\ndata:" in event or _DATA_LINE.search(event))


def split_events(block: bytes) -> list[bytes]:
    """Cut after each blank line that closes something. The pieces add up to the block."""
    if _is_one_event(block):
        return [block]
    if CR not in block and b"\n\n\n" not in block and not block.startswith(b"\n"):
        *whole, rest = block.split(b"\n\n")
        pieces = [event + b"\n\n" for event in whole]
        return [*pieces, rest] if rest else pieces
    pieces, lines = [], []
    for line in block.splitlines(keepends=True):
        lines.append(line)
        if line[0] in (CR, LF):
            pieces.append(b"".join(lines))
            lines.clear()
    return [*pieces, b"".join(lines)] if lines else pieces


def read_event(event: bytes) -> tuple[bytes, list[bytes]]:
    """An event's name and its data lines."""
    name, data = b"", []
    for line in event.removeprefix(BOM).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    return name, data


def closes_event(ending: bytes) -> bool:
    """Whether a write that ends in these three bytes leaves no event open."""
    return ending in (b"", b"\n", b"\r", b"\r\n") or ending.endswith((b"\n\n", b"\r\r", b"\n\r", b"\n\r\n", b"\r\r\n"))


def with_id(event: bytes, event_id: bytes) -> bytes:
    """The id goes last: fetch-event-source would take an earlier one from an event that is then cut."""
    return b"%b\nid: %b\n\n" % (event.rstrip(b"\r\n"), event_id)


def begins_like_events(start: bytes) -> bool | None:
    """Whether a body that starts so is an event stream. None if it is too early to say."""
    if BOM.startswith(start):
        return None
    start = start.removeprefix(BOM).lstrip(b"\r\n")
    if start.startswith(_BEGINNINGS):
        return True
    return None if any(beginning.startswith(start) for beginning in _BEGINNINGS) else False
