"""The wiring, and the ASGI app of the public port."""

from functools import partial

from starlette.types import Receive, Scope, Send

from gateway.access.gate import Gate
from gateway.dialects import spoken_by_caller
from gateway.downstream.request import Request, TrustedProxies
from gateway.downstream.response import error_answer
from gateway.endpoints import STREAMS_PATH, Endpoints
from gateway.failures import Refusal
from gateway.headers import Headers
from gateway.probe import Probes
from gateway.proxy import Proxy, streams_the_file_limit_allows
from gateway.relay.call import PATH_END_BYTES
from gateway.resume.service import Resumption
from gateway.resume.store import MemoryStore
from gateway.routing import Router, below
from gateway.settings import Settings
from gateway.settings.model import OWN_PREFIX
from gateway.telemetry.log import Log
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.tally import Tally

_OWN_PREFIX = OWN_PREFIX.encode()


class Gateway:
    """It needs the Response that our protocol puts in the scope."""

    def __init__(self, settings: Settings, log: Log) -> None:
        self._base_path = settings.base_path.encode()
        self._trusted_proxies = TrustedProxies(settings.trusted_proxies)
        self.gate = Gate(settings)
        self._cors = self.gate.cors if self.gate.cors.is_set else None
        self._router = Router(settings.routes)
        self._store = MemoryStore(settings.resume.max_total_bytes)

        metrics = Metrics([route.name for route in settings.routes])
        metrics.replay_bytes.set_function(lambda: self._store.budget.used)
        for route in self._router.routes:
            for upstream in route.upstreams if route.fails_over else ():
                metrics.upstream_out(route.name, upstream.name).set_function(
                    partial(getattr, upstream.health, "is_out")
                )
        self.recorder = Recorder(metrics, log)
        max_streams = settings.max_streams or streams_the_file_limit_allows()
        resumption = Resumption(
            self._store, self.gate, self.recorder, self._base_path + STREAMS_PATH.encode(), max_streams
        )
        self.proxy = Proxy(settings, self._router, self.gate, self.recorder, resumption, max_streams)
        self.endpoints = Endpoints(self.gate, self.recorder, resumption, Probes(settings.stream))

    async def close(self) -> None:
        self._store.close()
        await self.gate.close()
        for route in self._router.routes:
            for upstream in route.upstreams:
                await upstream.transport.aclose()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, self._trusted_proxies)
        if self._base_path and (rest := below(self._base_path, request.path)) is not None:
            request.path = rest or b"/"
        request.is_for_gateway = below(_OWN_PREFIX, request.path) is not None
        request.response.decorate = partial(self._decorate, request)
        tally = Tally.of(request)
        try:
            if self._cors and (preflight := self._cors.answer_preflight(request)) is not None:
                request.response.decorate = lambda headers: self._decorate(request, headers) + preflight
                request.response.send_whole(204, [], b"")
            elif request.is_for_gateway:
                await self.endpoints.serve(request, scope, receive)
            else:
                await self.proxy.serve(request, receive, tally)
        except Refusal as refusal:
            error = refusal.error
            dialect = spoken_by_caller(request.path[-PATH_END_BYTES:], request.by_name)
            request.response.send_whole(error.status, *error_answer(dialect, error, refusal.retry_after))
            tally.caller = request.caller
            self.recorder.refused(tally, error)
        await request.response.over

    def _decorate(self, request: Request, headers: Headers) -> Headers:
        headers = [*headers, (b"gateway-request-id", request.id.encode())]
        return self._cors.decorate(request, headers) if self._cors else headers
