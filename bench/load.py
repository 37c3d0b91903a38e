"""Both ends of the load, in one process, so that an event's delay is read off one clock."""

import asyncio
import fcntl
import json
import struct
import termios
import time
from urllib.parse import parse_qsl

import aiofastnet
import httptools
import jwt

from bench.proxies import JWT_SECRET

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\nx-request-id: r\r\n\r\n"
# The size and shape of OpenAI's chunks. The token is the time at which it was sent.
EVENT = (
    b'data: {"id":"chatcmpl-0123456789abcdefghijklmnopqrs","object":"chat.completion.chunk","created":1700000000,'
    b'"model":"bench-model-2025-01-01","service_tier":"default","system_fingerprint":"fp_0123456789","choices":'
    b'[{"index":0,"delta":{"content":"%b"},"logprobs":null,"finish_reason":null}],"usage":null}\n\n'
)
ENDING = (
    b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}],'
    b'"usage":{"prompt_tokens":9,"completion_tokens":9}}\n\ndata: [DONE]\n\n'
)
STAMP_AT = EVENT.index(b"%b")
STAMP_BYTES = 16
TOKEN = jwt.encode({"sub": "bench", "exp": time.time() + 86400}, JWT_SECRET)


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def stamped():
    return chunked(EVENT % (b"%016d" % time.monotonic_ns()))


class Generation(asyncio.Protocol):
    """The upstream's end. The query says what to send: `events` of `size`, or `paced`, or `flood`."""

    def __init__(self, model):
        self.model = model
        self.parser = httptools.HttpRequestParser(self)
        self.flooding = False
        self.written = 0

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self.flooding = False
        self.model.open.pop(self, None)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.query = dict(parse_qsl(url.partition(b"?")[2].decode()))

    def on_message_complete(self):
        if "events" in self.query:
            event = chunked(EVENT % (b"x" * int(self.query.get("size", 4))))
            self.transport.write(HEAD + event * int(self.query["events"]) + chunked(ENDING) + b"0\r\n\r\n")
            return
        self.model.open[self] = None
        self.transport.write(HEAD + stamped())
        if "flood" in self.query:
            self.resume_writing()

    def pause_writing(self):
        self.flooding = False

    def resume_writing(self):
        if "flood" in self.query:
            self.flooding = True
            self._flood(stamped() * 100)

    def _flood(self, batch):
        if self.flooding and not self.transport.is_closing():
            self.written += len(batch)
            self.transport.write(batch)
            asyncio.get_running_loop().call_soon(self._flood, batch)

    def taken(self):
        """How much the other end's kernel has accepted."""
        unsent = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return self.written - self.transport.get_write_buffer_size() - struct.unpack("i", unsent)[0]


class Model:
    def __init__(self):
        self.open = {}

    async def start(self, tls=None):
        loop = asyncio.get_running_loop()
        self.server = await aiofastnet.create_server(
            loop, lambda: Generation(self), "127.0.0.1", 0, ssl=tls, backlog=4096
        )
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def pace(self, rate):
        """Send `rate` events a second on every open stream, spread evenly, until cancelled."""
        streams, start, sent = list(self.open), time.monotonic(), 0
        while True:
            due = int((time.monotonic() - start) * rate * len(streams))
            for turn in range(sent, due):
                streams[turn % len(streams)].transport.write(stamped())
            sent = due
            await asyncio.sleep(0.001)


class Totals:
    def __init__(self):
        self.events = 0
        self.delays = []


class Client(asyncio.Protocol):
    """The caller's end: one kept-alive connection."""

    def __init__(self, totals):
        self.totals = totals
        self.parser = httptools.HttpResponseParser(self)
        self.timed = False
        self.reads = 0
        self.started = self.finished = None

    @classmethod
    async def connect(cls, port, totals):
        loop = asyncio.get_running_loop()
        return (await aiofastnet.create_connection(loop, lambda: cls(totals), "127.0.0.1", port))[1]

    def send(self, request):
        loop = asyncio.get_running_loop()
        self.started, self.finished, self.end = loop.create_future(), loop.create_future(), b""
        self.transport.write(request)

    async def ask(self, request):
        self.send(request)
        await self.finished
        if b"[DONE]" not in self.end:
            raise RuntimeError(f"an answer was not whole: {self.end!r}")

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_headers_complete(self):
        if (status := self.parser.get_status_code()) != 200:
            self.started.set_exception(RuntimeError(f"the proxy answered {status}"))

    def on_body(self, body):
        self.totals.events += body.count(b"data: ")
        self.reads += 1
        self.end = (self.end + body[-80:])[-80:]
        if self.timed and (stamp := body[STAMP_AT : STAMP_AT + STAMP_BYTES]).isdigit():
            self.totals.delays.append(time.monotonic_ns() - int(stamp))
        if not self.started.done():
            self.started.set_result(None)

    def on_message_complete(self):
        self.finished.set_result(None)


def request(query, prompt_bytes=200):
    """With the headers that OpenAI's Python SDK sends."""
    messages = [{"role": "user", "content": ("A line of a prompt.\n" * (prompt_bytes // 21 + 1))[:prompt_bytes]}]
    body = json.dumps({"messages": messages, "model": "bench-model", "stream": True}).encode()
    head = (
        f"POST /v1/chat/completions?{query} HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept-Encoding: gzip, deflate\r\n"
        "Connection: keep-alive\r\nAccept: application/json\r\nContent-Type: application/json\r\n"
        "User-Agent: OpenAI/Python 3.0.0\r\nX-Stainless-Lang: python\r\nX-Stainless-OS: Linux\r\n"
        "X-Stainless-Runtime: CPython\r\nX-Stainless-Retry-Count: 0\r\n"
        f"Authorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
