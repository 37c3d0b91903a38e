"""A request's phases: route, admit, open upstream, relay, record."""

import resource

from starlette.types import Receive

from gateway.dialects import spoken_by_caller
from gateway.dialects.generic import Generic
from gateway.downstream.body import Body, BodyBudget, CallerLeft
from gateway.downstream.peek import peek
from gateway.downstream.request import Request
from gateway.downstream.response import error_answer
from gateway.failures import Failure, Outcome, Refusal
from gateway.headers import tokens
from gateway.jsontext import as_text
from gateway.relay.attempt import stream_headers
from gateway.relay.call import PATH_END_BYTES, Call
from gateway.relay.reader import FAILED_ID, Reader
from gateway.relay.stream import Stream
from gateway.routing import Router, by_model, model_in_path
from gateway.settings import Settings
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.tally import Tally

_SHUTDOWN = Failure(Outcome.SHUTDOWN, "The gateway shut down before the answer was complete.")


def streams_the_file_limit_allows() -> int:
    """Each takes two descriptors. A tenth is left for idle connections, refusals and scrapes."""
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63, 2**20)
    return max((files - max(files // 10, 32)) // 2, 1)


class Proxy:
    def __init__(self, settings: Settings, router: Router, recorder: Recorder) -> None:
        self.max_streams = settings.max_streams or streams_the_file_limit_allows()
        self.streams: set[Stream] = set()
        self._router = router
        self._recorder = recorder
        self._budget = BodyBudget(settings.max_request_bytes, settings.max_buffered_bytes)

    async def serve(self, request: Request, receive: Receive) -> None:
        tally = Tally(request.id, request.address, request.method, request.path, request.arrived)
        body = Body(self._budget)
        try:
            call = await self._admit(request, receive, body, tally)
        except Refusal as refusal:
            self.refuse(request, refusal, tally)
            call = None
        except CallerLeft:
            call = None
        except BaseException:
            body.release()
            raise
        if call is None or request.response.over.done():
            body.release()
        elif request.header(b"last-event-id") == FAILED_ID and request.method == "POST":
            # fetch-event-source is back after an error frame. Only a clean end stops it.
            body.release()
            request.response.send_whole(200, stream_headers(Generic.stream_headers()), b"")
            self._recorder.count_request(tally.route, 200)
        else:
            self._relay(call, tally)
        await request.response.over

    def refuse(self, request: Request, refusal: Refusal, tally: Tally) -> None:
        error = refusal.error
        dialect = spoken_by_caller(request.path[-PATH_END_BYTES:], request.by_name)
        request.response.send_whole(error.status, *error_answer(dialect, error, refusal.retry_after))
        self._recorder.refused(tally, error)

    def stop_all(self) -> None:
        for stream in list(self.streams):
            stream.stop(_SHUTDOWN)

    async def _admit(self, request: Request, receive: Receive, body: Body, tally: Tally) -> Call:
        routes, rest = self._router.by_path(request.path)
        tally.route = routes[0].name if len(routes) == 1 else ""
        _check_protocol(request)
        self._check_room()
        await body.read(request, receive)
        fields = await peek(request, body.data, self._budget.max_request_bytes)
        model = model_in_path(request.method, rest) or as_text(fields.model) or None
        route = by_model(routes, model)
        tally.route = route.name
        tally.note_model(model)
        self._check_room()  # Again, since others were admitted while the body arrived.
        return Call(request, route, rest, body, fields.stream)

    def _check_room(self) -> None:
        if len(self.streams) >= self.max_streams:
            message = f"The gateway has {self.max_streams} streams open (max_streams). Try again."
            raise Refusal(503, "overloaded", message, retry_after=1)

    def _relay(self, call: Call, tally: Tally) -> None:
        stream = Stream(call, tally, self._on_end)
        self.streams.add(stream)
        self._recorder.opened(tally)
        stream.open(Reader(call.request, stream, call.route.stream, tally, known_to_stream=call.known_to_stream))

    def _on_end(self, stream: Stream) -> None:
        self.streams.discard(stream)
        self._recorder.closed(stream.tally)


def _check_protocol(request: Request) -> None:
    if b"upgrade" in request.by_name and b"websocket" in tokens(request.header(b"upgrade")):
        raise Refusal(426, "websocket_not_supported", "The gateway relays HTTP streams, not WebSockets.")
    if request.header(b"transfer-encoding").lower() not in (b"", b"chunked"):
        raise Refusal(501, "not_implemented", "The only Transfer-Encoding that is supported is chunked.")
