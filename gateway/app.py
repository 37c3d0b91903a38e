"""The wiring: the public app, the gateway's own endpoints, and the admin app."""

from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as WebRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from gateway import routing
from gateway.access.cors import Cors
from gateway.downstream.request import Request, TrustedProxies
from gateway.failures import Refusal
from gateway.headers import Headers
from gateway.relay.proxy import Proxy
from gateway.settings import Settings
from gateway.settings.model import OWN_PREFIX
from gateway.telemetry.log import Log
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.tally import Tally

_OWN_PREFIX = OWN_PREFIX.encode()
_NO_STORE = {"cache-control": "no-store"}


class Gateway:
    """The ASGI app of the public port. It needs the Response that our protocol puts in the scope."""

    def __init__(self, settings: Settings, log: Log) -> None:
        self.ready = True
        self.router = routing.Router(settings.routes)
        self.recorder = Recorder(Metrics([route.name for route in settings.routes]), log)
        self.proxy = Proxy(settings, self.router, self.recorder)
        self._base_path = settings.base_path.encode()
        self._trusted_proxies = TrustedProxies(settings.trusted_proxies)
        self._cors = Cors(settings.cors.origins) if settings.cors.origins else None

        probes = [Route(f"{OWN_PREFIX}/health", self._health), Route(f"{OWN_PREFIX}/ready", self._ready)]
        self._endpoints = Router(probes, redirect_slashes=False)
        self.admin = Starlette(routes=[Route("/metrics", self._metrics), *probes])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, self._trusted_proxies)
        if self._base_path and (rest := routing.below(self._base_path, request.path)) is not None:
            request.path = rest or b"/"
        request.response.decorate = partial(self._decorate, request)
        try:
            if self._cors and (preflight := self._cors.answer_preflight(request)) is not None:
                request.response.decorate = lambda headers: self._decorate(request, headers) + preflight
                request.response.send_whole(204, [], b"")
            elif routing.below(_OWN_PREFIX, request.path) is not None:
                await self._serve_own(request, scope, receive)
            else:
                await self.proxy.serve(request, receive)
        except Refusal as refusal:
            tally = Tally(request.id, request.address, request.method, request.path, request.arrived)
            self.proxy.refuse(request, refusal, tally)
        await request.response.over

    def _decorate(self, request: Request, headers: Headers) -> Headers:
        headers = [*headers, (b"gateway-request-id", request.id.encode())]
        return self._cors.decorate(request, headers) if self._cors else headers

    async def _serve_own(self, request: Request, scope: Scope, receive: Receive) -> None:
        response = request.response

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                response.start(message["status"], message["headers"])
                return
            if message["body"]:
                response.write(message["body"])
            if not message.get("more_body"):
                response.finish()

        # With an `app` in the scope, Starlette raises its 404 and 405 for us to word.
        scope = {**scope, "app": self, "path": request.path.decode("latin-1")}
        try:
            await self._endpoints(scope, receive, send)
        except HTTPException as error:
            code = error.detail.lower().replace(" ", "_")
            raise Refusal(error.status_code, code, f"{error.detail}: {OWN_PREFIX}/ is the gateway's own.") from None

    async def _health(self, request: WebRequest) -> Response:
        return JSONResponse({"status": "ok"}, headers=_NO_STORE)

    async def _ready(self, request: WebRequest) -> Response:
        status, code = ("ready", 200) if self.ready else ("draining", 503)
        return JSONResponse({"status": status}, code, headers=_NO_STORE)

    async def _metrics(self, request: WebRequest) -> Response:
        return Response(await self.recorder.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
