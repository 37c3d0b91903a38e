"""Where each top-level field of a request body lies, repeats included.

Slower than the peek, and used only where a second reading of the body would matter.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

# As in Starlette's own form parser.
_MAX_FIELDS = 1000
_MAX_PART_HEAD_BYTES = 8192

_skip_value = json.JSONDecoder().raw_decode
_OPENING = re.compile(r"(?:\xef\xbb\xbf)?\s*\{\s*")
_COLON = re.compile(r"\s*:\s*")
_SEPARATOR = re.compile(r"\s*(?:(,)\s*|\}\s*\Z)")
_BOUNDARY = re.compile(rb'multipart/form-data\s*;(?:[^;"]*;)*?\s*boundary="?([^";]+)', re.IGNORECASE)
_PART_NAME = re.compile(rb"[;\s]name\*?\s*=\s*(?:[\w-]+'\w*')?([^;\r\n]*)", re.IGNORECASE)


class Field(NamedTuple):
    name: str
    start: int
    end: int


def is_form(content_type: bytes) -> bool:
    return _BOUNDARY.match(content_type) is not None


def fields_of(body: bytes, content_type: bytes) -> list[Field] | None:
    """None if the body is neither a JSON object nor a multipart form."""
    boundary = _BOUNDARY.match(content_type)
    try:
        return list(_form_fields(body, b"--" + boundary[1].strip()) if boundary else _json_fields(body))
    except (ValueError, RecursionError):
        return None


def _json_fields(body: bytes) -> Iterator[Field]:
    text = body.decode("latin-1")  # So that an offset in the text is one in the body.
    position = _expect(_OPENING, text, 0).end()
    if text[position:].rstrip() == "}":
        return
    for _ in range(_MAX_FIELDS):
        name, position = _skip_value(text, position)
        start = _expect(_COLON, text, position).end()
        _, end = _skip_value(text, start)
        yield Field(str(name), start, end)
        separator = _expect(_SEPARATOR, text, end)
        if not separator[1]:
            return
        position = separator.end()
    raise ValueError("too many fields")


def _expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if found := pattern.match(text, position):
        return found
    raise ValueError("not a JSON object")


def _form_fields(body: bytes, delimiter: bytes) -> Iterator[Field]:
    position = body.index(delimiter) + len(delimiter)
    for _ in range(_MAX_FIELDS):
        following = body.find(delimiter, position)
        if following < 0:
            return
        start = body.index(b"\r\n\r\n", position, min(following, position + _MAX_PART_HEAD_BYTES)) + 4
        # Loosely, so that no spelling that some server accepts goes unseen.
        for name in _PART_NAME.findall(body, position, start):
            yield Field(unquote(name).replace("\\", "").strip("\"' "), start, max(following - 2, start))
        position = following + len(delimiter)
    raise ValueError("too many fields")
