from tests.harness.events import CHAT_PATH, HELLO, chunk

ON = {"gateway-resume": "on"}
KEY = {"idempotency-key": "0123456789abcdef"}
BIG = chunk("x" * 1000)


def stamped(caller, number, event):
    return b"%bid: %b.%d\n\n" % (event[:-1], caller.header("gateway-stream-id").encode(), number)


async def begin(gateway, upstream, headers=ON, path=CHAT_PATH, first=HELLO):
    caller = await gateway.call(path, headers=headers)
    exchange = (await upstream.next()).start().send(first)
    await caller.read()
    caller.url, caller.id = caller.header("gateway-stream-url"), caller.header("gateway-stream-id")
    return caller, exchange


async def status(request):
    return (await (await request).head()).status
