"""`python -m bench [NAME ...]`: the median of alternating rounds, and whether each target is met."""

import argparse
import asyncio
import os
import resource
import ssl
import statistics
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trustme
import uvloop

from bench import proxies, workloads
from bench.load import Model

MB = 1_000_000
# Past this, a paced load no longer keeps its pace, and the figure would be the load's own.
_LOAD_LIMIT_PERCENT = 85


@dataclass
class Case:
    title: str
    workload: Callable
    contestants: tuple[str, ...] = ("gateway", "nginx", "plain")
    tls: bool = False
    targets: list[tuple[str, str, str | None, float]] = field(default_factory=list)
    """Whose figure, which, divided by whose, and at most how much."""


def _sized(title, **options):
    return Case(title, partial(workloads.requests, connections=1, seconds=1.5, **options), ("gateway", "nginx"))


CASES = {
    "events": Case(
        "400 streams x 40 events/s, TLS upstream",
        partial(workloads.paced, streams=400, rate=40),
        ("gateway", "nginx", "plain", "direct"),
        tls=True,
        targets=[("gateway", "CPU µs/event", "nginx", 2), ("gateway", "CPU µs/event", "plain", 1 / 4)],
    ),
    "events-light": Case(
        "100 streams x 40 events/s, TLS upstream: a pace that the plain relay can keep",
        partial(workloads.paced, streams=100, rate=40),
        tls=True,
    ),
    "resume": Case(
        "150 streams x 40 events/s, TLS upstream, by resume mode (gateway: on-request, and not asked)",
        partial(workloads.paced, streams=150, rate=40),
        ("redis", "resume", "resume-off", "gateway"),
        tls=True,
        targets=[("resume", "CPU µs/event", "resume-off", 1.5), ("redis", "CPU µs/event", "resume-off", 2)],
    ),
    "requests": Case(
        "Short streamed requests (10 events), 16 kept-alive connections",
        partial(workloads.requests, connections=16, query="events=10"),
        targets=[("gateway", "CPU µs/request", "plain", 1 / 6)],
    ),
    "auth": Case(
        "Short streamed requests, with a JWT and all three limits, and without",
        partial(workloads.requests, connections=16, query="events=10"),
        ("guarded", "gateway"),
        targets=[("guarded", "CPU µs/request", "gateway", 1.25)],
    ),
    "features": Case(
        "150 streams x 40 events/s, TLS upstream, with a JWT and limits, a spare upstream, continuation, or none",
        partial(workloads.paced, streams=150, rate=40),
        ("guarded", "spare", "continuation", "gateway"),
        tls=True,
    ),
    "failover": Case(
        "Whole requests whose first upstream refuses the connection, and ordinary ones",
        workloads.first_requests,
        ("moving", "gateway"),
        targets=[("moving", "took p50 ms", None, 10)],
    ),
    "open": Case(
        "8,000 open streams",
        partial(workloads.open_streams, streams=8000),
        ("gateway", "nginx"),
        targets=[("gateway", "KB/stream", None, 40)],
    ),
    "open-tls": Case(
        "8,000 open streams, TLS upstream",
        partial(workloads.open_streams, streams=8000),
        ("gateway", "nginx"),
        tls=True,
    ),
    "stalled": Case("A caller that reads nothing", workloads.stalled, targets=[("gateway", "KiB taken", None, 2048)]),
    "event-2mb": _sized("One event of 2 MB", query=f"events=1&size={2 * MB}"),
    "event-20mb": _sized("One event of 20 MB", query=f"events=1&size={20 * MB}"),
    "body-3mb": _sized("One request body of 3 MB", query="events=1", prompt_bytes=3 * MB),
    "body-30mb": _sized("One request body of 30 MB", query="events=1", prompt_bytes=30 * MB),
}


async def one_round(case, name, folder, tls):
    model = await Model().start(tls if case.tls else None)
    if name == "direct":  # No proxy: the delay that the load has by itself.
        model.server.close()
        model = await Model().start()
        contestant = nullcontext(proxies.Proxy(int(model.url.rpartition(":")[2]), None))
    else:
        contestant = proxies.running(name, folder, model.url)
    try:
        async with contestant as proxy, asyncio.timeout(180):
            return await case.workload(proxy, model)
    finally:
        model.server.close()
        await asyncio.sleep(0.3)


def report(case, medians):
    names = list(medians)
    print(f"\n{case.title}\n{'':18}" + "".join(f"{name:>14}" for name in names))
    for figure in medians[names[0]]:
        print(f"  {figure:16}" + "".join(f"{medians[name].get(figure, 0):14,.2f}" for name in names))
    for name in names:
        if "delay p50 ms" in medians[name] and medians[name]["load core %"] > _LOAD_LIMIT_PERCENT:
            print(f"  INVALID: the load could not keep its pace against {name}")
        if "delay p50 ms" in medians[name] and medians[name]["proxy core %"] > _LOAD_LIMIT_PERCENT:
            print(f"  NOTE: {name} filled its core, so events shared reads and its cost for each is understated")
    for name, figure, other, limit in case.targets:
        if name in medians and (other is None or other in medians):
            value = medians[name][figure] / (medians[other][figure] if other else 1)
            verdict = "met" if value <= limit else "MISSED"
            print(f"  {name} {figure}{f' / {other}' if other else ''}: {value:.3g}, at most {limit:.4g}: {verdict}")


async def main(arguments):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        for case in map(CASES.get, arguments.cases or CASES):
            rounds = {name: [] for name in case.contestants if not arguments.only or name in arguments.only}
            for _ in range(arguments.rounds):
                for name, results in rounds.items():
                    results.append(await one_round(case, name, folder, tls))
            report(
                case,
                {
                    name: {figure: statistics.median(result[figure] for result in results) for figure in results[0]}
                    for name, results in rounds.items()
                },
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench")
    parser.add_argument("cases", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", metavar="CONTESTANT")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(unknown)}")
    os.sched_setaffinity(0, {proxies.LOAD_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(main(arguments))
