"""What each command does to the process: limits, logging, signals and the start-up text."""

import argparse
import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvloop

from gateway import banner
from gateway.demo.api import serve_fake_api
from gateway.doctor import command as doctor_command
from gateway.doctor.findings import CannotTest
from gateway.doctor.target import Target
from gateway.routing import Router
from gateway.server import Server, running
from gateway.settings import Settings, load_settings
from gateway.telemetry.log import Log, LogHandler

Flags = dict[str, Any]


def check(file: Path | None, flags: Flags) -> None:
    settings = load_settings(file, flags)
    Router(settings.routes)  # Loads the certificates and reads HTTPS_PROXY.
    lines = [f"{file or 'The settings'}: OK", *banner.routes(settings), ""]
    sys.stdout.buffer.write("\n".join(lines).encode(errors="replace"))


def serve(file: Path | None, flags: Flags) -> None:
    settings = load_settings(file, flags)
    _run(lambda log: _serve(settings, log, banner.for_serve))


def demo(flags: Flags) -> None:
    async def serve_demo(log: Log) -> None:
        async with serve_fake_api() as url:
            routes = [{"name": "demo", "upstreams": [{"url": url}]}]
            # Beats that come quickly enough to watch.
            settings = load_settings(None, flags | {"routes": routes}, defaults={"stream": {"heartbeat": 2}})
            await _serve(settings, log, banner.for_demo)

    _run(serve_demo)


def doctor(args: argparse.Namespace) -> int:
    try:
        target = Target.parse(args.urls, args.header, args.data, args.silence, args.cacert)
        return uvloop.run(doctor_command.run(target, as_json=args.json))
    except CannotTest as error:
        print(f"gateway: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        pass
    return 2


def _run(main: Callable[[Log], Coroutine[Any, Any, None]]) -> None:
    _raise_file_limit()
    log = Log(sys.stdout.fileno())
    logging.basicConfig(handlers=[LogHandler(log)], format="%(message)s")
    logging.getLogger("gateway").setLevel(logging.INFO)
    try:
        uvloop.run(main(log))
    finally:
        log.close()


async def _serve(settings: Settings, log: Log, describe: Callable[[Server], str]) -> None:
    stopping = asyncio.Event()

    def on_signal() -> None:
        if stopping.is_set():
            server.gateway.proxy.stop_all()
            loop.call_later(0.01, _exit_now, log)  # Once the error frames are written.
        stopping.set()

    loop = asyncio.get_running_loop()
    async with running(settings, log) as server:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal)
        _calm_garbage_collector()
        print(describe(server), file=sys.stderr, flush=True)
        await stopping.wait()
        await server.drain()


def _exit_now(log: Log) -> None:
    log.close(wait=0.1)
    os._exit(0)


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and then refuses more than OPEN_MAX.
    wanted = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _calm_garbage_collector() -> None:
    """Imports never become garbage, and open streams need not be walked every 700 allocations."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000, 20, 50)
