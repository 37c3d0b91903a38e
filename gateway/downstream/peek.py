"""One look into a request body, for `model` and `stream`. The body itself is never changed."""

import asyncio
import re
from typing import Any

import msgspec

from gateway.compression import CorruptData, Decoder, decoder_for
from gateway.downstream.body import too_large
from gateway.downstream.request import Request
from gateway.failures import Refusal
from gateway.jsontext import as_object, loads


class Peek(msgspec.Struct, gc=False):
    model: Any = None
    stream: Any = None


_decode = msgspec.json.Decoder(Peek).decode
# Content-Type is no guide: `curl -d` calls JSON a form.
_begins_like_json = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{").match
_BOUNDARY = re.compile(rb'multipart/form-data\s*;.*?boundary="?([^";]+)', re.IGNORECASE)
_MODEL_PART = re.compile(
    rb'(?:\r\n[^\r\n]+){0,4}?\r\ncontent-disposition:\s*form-data;\s*name=(?:"model"|model)'
    rb"(?:\r\n[^\r\n]+){0,4}\r\n\r\n([^\r\n]*)",
    re.IGNORECASE,
)
_MODEL_PART_BYTES = 1024
# As in Starlette's own form parser.
_MAX_PARTS = 1000


async def peek(request: Request, body: bytes, max_bytes: int) -> Peek:
    if body and (decoder := decoder_for(request.header(b"content-encoding"))):
        body = await _decoded(decoder, body, max_bytes)
    if _begins_like_json(body):
        return _peek_json(body)
    if boundary := _BOUNDARY.match(request.header(b"content-type")):
        return Peek(model=_model_field(body, b"--" + boundary[1].strip()))
    return Peek()


async def _decoded(decoder: Decoder, body: bytes, max_bytes: int) -> bytes:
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


def _peek_json(body: bytes) -> Peek:
    try:
        return _decode(body)
    except (ValueError, RecursionError):
        fields = as_object(loads(body))
        return Peek(fields.get("model"), fields.get("stream"))


def _model_field(body: bytes, delimiter: bytes) -> str | None:
    position = 0
    for _ in range(_MAX_PARTS):
        if (found := body.find(delimiter, position)) < 0:
            break
        position = found + len(delimiter)
        if part := _MODEL_PART.match(body, position, position + _MODEL_PART_BYTES):
            return part[1].decode(errors="replace")
    return None
