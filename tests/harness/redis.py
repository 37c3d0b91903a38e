"""A real redis-server that a test can freeze, kill and start again."""

import asyncio
import signal

from redis import Redis

from tests.harness import until
from tests.harness.gateway import Running
from tests.harness.programs import accepts, free_port, program


class RedisServer:
    def __init__(self, folder):
        self._folder = folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = Redis(port=self.port)

    async def start(self):
        options = ("--port", str(self.port), "--bind", "127.0.0.1", "--save", "", "--loglevel", "warning")
        self._process = await asyncio.create_subprocess_exec(program("redis-server"), *options, cwd=self._folder)
        await until(lambda: accepts(self.port))
        return self

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    async def kill(self):
        self.client.close()
        if self._process.returncode is None:
            self._process.kill()
        await self._process.wait()


class Pair(Running):
    """Two gateways as one. A new request goes to the first, and whatever comes back for a stream to the second."""

    def __init__(self, first, second):
        self.__dict__.update(vars(first))
        self._both = (first, second)
        self._keys = set()

    async def call(self, target="/v1/chat/completions", *arguments, **options):
        headers = dict(options.get("headers") or (arguments[1] if len(arguments) > 1 else {}))
        key = (headers.get("idempotency-key"), headers.get("authorization"))
        comes_back = "/_gateway/" in target or "." in str(headers.get("last-event-id")) or key in self._keys
        if key[0]:
            self._keys.add(key)
        return await self._both[comes_back].call(target, *arguments, **options)

    async def metric(self, name, **labels):
        return sum([await each.metric(name, **labels) for each in self._both])

    def log_text(self):
        return "".join(each.log_text() for each in self._both)
