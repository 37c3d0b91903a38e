"""Telling a request's credentials from the rest of it."""

import hashlib
import re
from functools import lru_cache

from gateway.downstream.request import Request

_CREDENTIAL_WORDS = re.compile(rb"auth|key|token|secret")


@lru_cache(maxsize=512)
def is_credential(header_name: bytes) -> bool:
    """Cookies aside, which each use treats in its own way."""
    return header_name != b"idempotency-key" and _CREDENTIAL_WORDS.search(header_name) is not None


def without_scheme(value: bytes) -> bytes:
    return value[7:].strip() if value[:7].lower() == b"bearer " else value


def fingerprint(request: Request) -> bytes:
    """Equal for requests with the same credentials, in whichever header. Empty if there are none."""
    secrets = {without_scheme(value) for name, value in request.headers if is_credential(name)}
    secrets.add(request.parameter(b"key") or b"")
    secrets.discard(b"")
    return hashlib.sha256(b"\n".join(sorted(secrets))).digest() if secrets else b""
