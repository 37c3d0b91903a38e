"""JSON as models and their callers really write it."""

import json
from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode

NOT_JSON: Any = object()


def loads(text: bytes) -> Any:
    """The value, or NOT_JSON."""
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        pass
    # msgspec is strict, but a token can end inside a character or a surrogate pair, and a
    # logprob can be -Infinity. None of that makes an answer incomplete.
    try:
        return json.loads(text.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return NOT_JSON


def dumps(value: object) -> bytes:
    """One line of ASCII, so that no text can break out of a frame."""
    return json.dumps(value, separators=(",", ":")).encode()


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""
