"""Secrets come from variables and files. The settings hold only where they are."""

import hashlib
import os
import re
from pathlib import Path

_is_header_safe = re.compile(r"[ -~]+").fullmatch


def from_variable(name: str) -> bytes:
    if not (value := os.environ.get(name, "").strip()):
        # Anything but a plain name may be the secret itself, pasted in the wrong place.
        shown = re.fullmatch(r"[A-Z][A-Z0-9]{0,19}(?:_+[A-Z0-9]{1,20})*", name)
        raise ValueError(
            f"the variable {name} is not set" if shown else "no such variable is set; give its name, not its value"
        )
    return os.fsencode(value)


def key_from_variable(name: str) -> bytes:
    return _as_key(os.fsdecode(from_variable(name)))


def key_from_file(path: Path) -> bytes:
    try:
        return _as_key(path.read_text(encoding="utf-8-sig", errors="replace").strip())
    except OSError as error:
        raise ValueError(f"cannot read the file: {error.strerror}") from None


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _as_key(text: str) -> bytes:
    if not _is_header_safe(text):
        raise ValueError("expected a key: one line of plain ASCII")
    return text.encode()
