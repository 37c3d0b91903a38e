"""The relay that one writes first: StreamingResponse over httpx's stock transport."""

import ssl
import sys

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse
from starlette.routing import Route

HOP_BY_HOP = {"host", "connection", "content-length", "transfer-encoding", "keep-alive"}


def main(port, upstream, ca_file):
    client = httpx.AsyncClient(
        base_url=upstream,
        verify=ssl.create_default_context(cafile=ca_file),
        timeout=None,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=64),
    )

    def passed(headers):
        return {name: value for name, value in headers.items() if name not in HOP_BY_HOP}

    async def relay(request):
        target = httpx.URL(path=request.url.path, query=request.url.query.encode())
        outgoing = client.build_request("POST", target, headers=passed(request.headers), content=await request.body())
        answer = await client.send(outgoing, stream=True)
        return StreamingResponse(
            answer.aiter_raw(), answer.status_code, passed(answer.headers), background=BackgroundTask(answer.aclose)
        )

    app = Starlette(routes=[Route("/{path:path}", relay, methods=["POST"])])
    uvicorn.run(app, port=int(port), loop="uvloop", http="httptools", log_level="critical", backlog=4096)


if __name__ == "__main__":
    main(*sys.argv[1:])
