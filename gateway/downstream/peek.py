"""One look into a request body, for the few fields that the gateway acts on."""

import asyncio
import re
from typing import Any

import msgspec

from gateway.compression import CorruptData, decoder_for
from gateway.downstream.body import too_large
from gateway.downstream.fields import fields_of, is_form
from gateway.downstream.request import Request
from gateway.failures import Refusal
from gateway.jsontext import loads

_MAX_MODEL_BYTES = 1024


class Peek(msgspec.Struct, gc=False):
    model: Any = None
    stream: Any = None
    background: Any = None


UNREADABLE = Peek()
"""Of a body that is neither a JSON object nor a form."""

_decode = msgspec.json.Decoder(Peek).decode
_begins_like_json = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{").match


async def decoded(request: Request, body: bytes, max_bytes: int) -> bytes:
    """The body without its Content-Encoding, where that is one we know."""
    decoder = decoder_for(request.header(b"content-encoding"))
    if decoder is None:
        return body
    pieces, size = [], 0
    try:
        for piece in decoder.pieces(body):
            pieces.append(piece)
            if (size := size + len(piece)) > max_bytes:
                raise too_large(max_bytes, "decoded request body")
            if len(pieces) % 8 == 0:
                await asyncio.sleep(0)  # Live streams go first.
    except CorruptData:
        raise Refusal(400, "invalid_encoding", "The body does not match its Content-Encoding.") from None
    return b"".join(pieces)


def peek(body: bytes, content_type: bytes) -> Peek:
    if is_form(content_type):
        field = next((field for field in fields_of(body, content_type) or () if field.name == "model"), None)
        return Peek(field and body[field.start : field.end][:_MAX_MODEL_BYTES].decode(errors="replace"))
    # Otherwise Content-Type is no guide: `curl -d` calls JSON a form.
    if not _begins_like_json(body):
        return UNREADABLE if body else Peek()
    try:
        return _decode(body)
    except (ValueError, RecursionError):
        fields = loads(body)
        return Peek(*map(fields.get, Peek.__struct_fields__)) if isinstance(fields, dict) else UNREADABLE
