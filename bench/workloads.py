"""Each workload runs against one proxy and returns its figures by name."""

import asyncio
import socket
import statistics
import time
from contextlib import asynccontextmanager

from bench.load import Client, Totals, request
from gateway.upstream.health import FAILURES_TO_GO_OUT

_CONNECT_BATCH = 100


@asynccontextmanager
async def clients(proxy, totals, count, first_request=None):
    """`count` connections, each with its stream running if there is a `first_request`."""
    opened = []
    try:
        while len(opened) < count:
            batch = [await Client.connect(proxy.port, totals) for _ in range(min(_CONNECT_BATCH, count - len(opened)))]
            opened += batch
            if first_request:
                for client in batch:
                    client.send(first_request)
                await asyncio.gather(*(client.started for client in batch))
        yield opened
    finally:
        for client in opened:
            client.transport.abort()


class Meter:
    """CPU of the proxy and of the load, from now on."""

    def __init__(self, proxy):
        self._proxy = proxy
        self._start = (proxy.cpu_seconds(), time.process_time(), time.monotonic())

    def per(self, count, unit):
        now = (self._proxy.cpu_seconds(), time.process_time(), time.monotonic())
        proxy, load, wall = (end - start for end, start in zip(now, self._start, strict=True))
        return {
            f"CPU µs/{unit}": proxy / count * 1e6,
            f"{unit}s/s": count / wall,
            "proxy core %": proxy / wall * 100,
            "load core %": load / wall * 100,
        }


async def paced(proxy, model, streams, rate, seconds=4):
    totals = Totals()
    async with clients(proxy, totals, streams, request("paced=1")) as opened:
        pacing = asyncio.create_task(model.pace(rate))
        await asyncio.sleep(1)
        for client in opened[::8]:
            client.timed = True
        totals.events, meter = 0, Meter(proxy)
        redis, memory = proxy.redis and Meter(proxy.redis), proxy.redis and proxy.redis.memory()
        await asyncio.sleep(seconds)
        figures = meter.per(totals.events, "event")
        if redis:
            figures["Redis µs/event"] = redis.per(totals.events, "event")["CPU µs/event"]
            figures["Redis B/event"] = (proxy.redis.memory() - memory) / totals.events
        pacing.cancel()
    percentiles = statistics.quantiles(totals.delays, n=100)
    return figures | {"delay p50 ms": percentiles[49] / 1e6, "delay p99 ms": percentiles[98] / 1e6}


async def requests(proxy, model, connections, query, prompt_bytes=200, seconds=3):
    """Back to back, on kept-alive connections."""
    message, times = request(query, prompt_bytes), []

    async def ask_until(client, end):
        while (start := time.monotonic()) < end:
            await client.ask(message)
            times.append(time.monotonic() - start)

    async with clients(proxy, Totals(), connections) as opened:
        await asyncio.gather(*(ask_until(client, time.monotonic() + 0.5) for client in opened))
        times.clear()
        meter = Meter(proxy)
        await asyncio.gather(*(ask_until(client, time.monotonic() + seconds) for client in opened))
        return meter.per(len(times), "request") | {"took p50 ms": statistics.median(times) * 1e3}


async def open_streams(proxy, model, streams):
    await requests(proxy, model, 4, "events=3", seconds=0.2)
    before, totals = proxy.memory(), Totals()
    async with clients(proxy, totals, streams, request("paced=1")) as opened:
        for client in opened:
            client.timed = True
        pacing = asyncio.create_task(model.pace(1))
        await asyncio.sleep(3.5)
        pacing.cancel()
        served = sum(client.reads >= 3 for client in opened)
        return {"streams served": served, "KB/stream": (proxy.memory() - before) / streams / 1000}


async def stalled(proxy, model):
    with socket.create_connection(("127.0.0.1", proxy.port)) as sock:
        sock.sendall(request("flood=1"))
        await asyncio.sleep(2)
        return {"KiB taken": next(iter(model.open)).taken() / 1024}


async def first_requests(proxy, model):
    """So few that a failing upstream is not yet taken out, and each really moves."""
    times = []
    async with clients(proxy, Totals(), 1) as [client]:
        for _ in range(FAILURES_TO_GO_OUT):
            start = time.monotonic()
            await client.ask(request("events=1"))
            times.append((time.monotonic() - start) * 1e3)
    return {"took p50 ms": statistics.median(times), "slowest ms": max(times)}
