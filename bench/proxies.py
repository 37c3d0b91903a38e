"""The contestants, each one process on a core of its own."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import psutil

PROXY_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log; worker_rlimit_nofile 19000;
events {{ worker_connections 18000; }}
http {{
    access_log access.log; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    keepalive_requests 1000000;
    upstream model {{ server {address}; keepalive 64; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        client_max_body_size 64m;
        location / {{
            proxy_pass {scheme}://model; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_request_buffering off; proxy_ssl_protocols TLSv1.3;
        }}
    }}
}}
"""
GATEWAY = """
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:0"
{settings}
[[routes]]
{route}
upstreams = [{before}{{ url = "{upstream}", ca_file = "ca.pem", forward_credentials = true }}, {after}]
"""


def nginx(folder, port, upstream):
    scheme, address = upstream.split("://")
    (folder / "nginx.conf").write_text(NGINX.format(port=port, scheme=scheme, address=address))
    return ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]


def gateway_with(settings="", route="", before="", after=""):
    def gateway(folder, port, upstream):
        parts = {"settings": settings, "route": route, "before": before, "after": after}
        (folder / "gateway.toml").write_text(
            GATEWAY.format(port=port, upstream=upstream, **parts).replace("FOLDER", str(folder))
        )
        return [sys.executable, "-m", "gateway", "serve", "--config", folder / "gateway.toml"]

    return gateway


def plain(folder, port, upstream):
    return [sys.executable, "-m", "bench.plain_relay", str(port), upstream, folder / "ca.pem"]


JWT_SECRET = "a secret for the benchmark alone, 32 bytes or more"
GUARDED = """
auth.jwt = { secret_env = "BENCH_JWT_SECRET" }
limits = { streams = 1000, requests_per_minute = 1_000_000, tokens_per_day = 1_000_000_000 }
"""
# Nothing listens on port 1.
REFUSING = '{ url = "http://127.0.0.1:1", forward_credentials = false }, '
PROXIES = {
    "spare": gateway_with(after=REFUSING),
    "moving": gateway_with(before=REFUSING),
    "continuation": gateway_with(route="continuation = true"),
    "guarded": gateway_with(GUARDED),
    "gateway": gateway_with(),
    "resume": gateway_with('resume.mode = "always"'),
    "resume-off": gateway_with('resume.mode = "off"'),
    "redis": gateway_with('resume.mode = "always"\nredis_url = "unix://FOLDER/redis.sock"'),
    "nginx": nginx,
    "plain": plain,
}


class Proxy:
    def __init__(self, port, pid, redis=None):
        self.port, self._pid, self.redis = port, pid, redis

    def cpu_seconds(self):
        """User and system time of all its threads, to the nanosecond."""
        if self._pid is None:
            return 0
        threads = Path(f"/proc/{self._pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def memory(self):
        return psutil.Process(self._pid).memory_info().rss


@asynccontextmanager
async def running(name, folder, upstream):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    with ExitStack() as stack:
        redis = None
        if name == "redis":
            options = ["--port", "0", "--unixsocket", folder / "redis.sock", "--save", ""]
            redis = Proxy(None, stack.enter_context(_started(LOAD_CORE, ["redis-server", *options], folder)).pid)
        process = stack.enter_context(_started(PROXY_CORE, PROXIES[name](folder, port, upstream), folder))
        while True:
            if process.poll() is not None:
                raise RuntimeError(f"{name} did not start: {(folder / 'output').read_text()}")
            with socket.socket() as sock:
                if sock.connect_ex(("127.0.0.1", port)) == 0:
                    break
            await asyncio.sleep(0.05)
        yield Proxy(port, process.pid, redis)


@contextmanager
def _started(core, command, folder):
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin", "BENCH_JWT_SECRET": JWT_SECRET}
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            ["taskset", "-c", str(core), *command], stdout=output, stderr=output, env=environment
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
