"""The gateway's life: listen, serve, drain."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from gateway.app import Gateway
from gateway.downstream.listener import Listener
from gateway.relay.reader import HANG_UP_SECONDS
from gateway.settings import Settings
from gateway.telemetry.log import Log

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass
class Server:
    settings: Settings
    gateway: Gateway
    public: Listener
    admin: Listener

    async def drain(self) -> None:
        """Return once every answer has finished, or has been told that it cannot."""
        settings, proxy = self.settings, self.gateway.proxy
        self.gateway.endpoints.begin_draining()
        if proxy.streams or settings.drain_delay:
            logger.info(
                "Draining %d open streams for up to %g s. Signal again to stop now.",
                len(proxy.streams),
                settings.drain_timeout,
            )
        await asyncio.sleep(settings.drain_delay)
        self.public.stop_accepting()
        await _wait_while(
            lambda: bool(proxy.streams) or self.public.busy, settings.drain_timeout - settings.drain_delay
        )
        proxy.stop_all()
        await _wait_while(lambda: self.public.busy, HANG_UP_SECONDS + 0.5)


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while condition():
                await asyncio.sleep(_POLL_SECONDS)


@asynccontextmanager
async def running(settings: Settings, log: Log) -> AsyncIterator[Server]:
    gateway = Gateway(settings, log)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(gateway.close)
        public = Listener(settings.listen, "listen")
        stack.push_async_callback(public.close)
        admin = Listener(settings.admin_listen, "admin_listen")
        stack.push_async_callback(admin.close)
        stack.callback(gateway.proxy.stop_all)
        stack.callback(asyncio.create_task(gateway.recorder.watch_loop_lag()).cancel)
        await admin.start(gateway.endpoints.admin)
        await public.start(gateway, on_refusal=gateway.recorder.count_refusal)
        yield Server(settings, gateway, public, admin)
