"""Small requests and events."""

import json

CHAT_PATH = "/v1/chat/completions"
CHAT_BODY = b'{"model":"m","stream":true}'
DONE = b"data: [DONE]\n\n"


def data(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def chunk(text=None, *, finish=None, index=0, **more):
    delta = {} if text is None else {"content": text}
    return data({"choices": [{"index": index, "delta": delta, "finish_reason": finish}], **more})


def named(kind, **value):
    return b"event: %b\n" % kind.encode() + data({"type": kind, **value})


def last_error(body):
    """The error object of the last error frame."""
    frame = body[body.rindex(b"event: error\n") :]
    return json.loads(frame.split(b"\n")[1].removeprefix(b"data: "))["error"]


def events_in(body):
    """The name, data and id of each whole event."""
    events = []
    for block in body.replace(b"\r\n", b"\n").split(b"\n\n")[:-1]:
        fields = dict(line.split(b": ", 1) for line in block.split(b"\n") if b": " in line)
        if b"data" in fields:
            events.append((fields.get(b"event"), fields[b"data"], fields.get(b"id")))
    return events


HELLO = chunk("你好")
STOP = chunk(finish="stop")
