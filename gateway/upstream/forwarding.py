"""What an upstream is sent: the target under its base URL, and the caller's headers."""

import re
from urllib.parse import unquote_to_bytes

import httpx

from gateway.downstream.body import Body
from gateway.downstream.request import Request
from gateway.failures import Refusal
from gateway.headers import HOP_BY_HOP, Headers, end_to_end, joined
from gateway.settings import UpstreamSettings
from gateway.upstream.transport import Transport

_VERSION = rb"/v\d+(?:(?:alpha|beta)\d*)?"
_ENDS_IN_VERSION = re.compile(_VERSION + rb"(?:/openai)?$")
_LEADING_VERSION = re.compile(_VERSION + rb"(?=/|$)")
# All that some server takes for the end of a segment.
_SEGMENT_END = re.compile(rb"[/\\;?#\x00]")

_REWRITTEN = HOP_BY_HOP | {b"host", b"content-length", b"accept-encoding", b"expect"}


class Upstream:
    def __init__(self, settings: UpstreamSettings, *, preserve_host: bool) -> None:
        self.url = settings.url
        self.transport = Transport(settings.url, settings.ca_file)
        self._preserve_host = preserve_host
        self._host = settings.url.netloc
        self._typed_path, _, query = settings.url.raw_path.partition(b"?")
        self._base = self._typed_path.rstrip(b"/")
        self._versioned = bool(_ENDS_IN_VERSION.search(self._base))
        self._parameters = [item for item in query.split(b"&") if item]

    def path_for(self, rest: bytes) -> bytes:
        """The upstream's path for what follows the route's prefix."""
        if self._versioned and (version := _LEADING_VERSION.match(rest)):
            rest = rest[version.end() :]
        if _climbs_out(rest):
            raise Refusal(400, "invalid_path", 'The path climbs out of its route with "..".')
        return self._base + rest if rest else self._typed_path

    def build_request(self, request: Request, path: bytes, body: Body) -> httpx.Request:
        headers = end_to_end(request.headers, _REWRITTEN)
        host = self._host
        if self._preserve_host:
            host = request.header(b"host") or host
            headers = _with_forwarded(headers, request)
        headers = [(b"host", host), *headers, (b"accept-encoding", b"identity")]
        if request.declares_body:
            headers.append((b"content-length", b"%d" % len(body.data)))
        extensions = {"target": path + self._query_for(request), "sent": body.release}
        return httpx.Request(request.method, self.url, headers=headers, stream=body, extensions=extensions)

    def _query_for(self, request: Request) -> bytes:
        if not self._parameters:
            return request.question_mark + request.query
        given = {item.partition(b"=")[0] for item in request.query.split(b"&")}
        lacking = [item for item in self._parameters if item.partition(b"=")[0] not in given]
        return b"?" + b"&".join(filter(None, (request.query, *lacking)))


def _climbs_out(path: bytes) -> bool:
    """Whether any server could resolve this path to somewhere above its start."""
    if b".." not in path and b"%" not in path:
        return False
    depth = 0
    for segment in path.split(b"/"):
        names = [name.strip() for name in _SEGMENT_END.split(unquote_to_bytes(unquote_to_bytes(segment)))]
        if b".." in names:
            depth -= names.count(b"..")
        elif names[0] not in (b"", b"."):
            depth += 1
        if depth < 0:
            return True
    return False


def _with_forwarded(headers: Headers, request: Request) -> Headers:
    # The app trusts what we send it, so a stranger's claims stop here.
    if not request.via_trusted_proxy:
        headers = [h for h in headers if not h[0].startswith((b"x-forwarded-", b"forwarded", b"x-real-ip"))]
    chain = b", ".join(filter(None, (joined(headers, b"x-forwarded-for"), request.peer.encode())))
    kept = [header for header in headers if header[0] not in (b"x-forwarded-for", b"x-forwarded-proto")]
    return [*kept, (b"x-forwarded-for", chain), (b"x-forwarded-proto", request.scheme.encode())]
