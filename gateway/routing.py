"""Choosing a route by prefix and model."""

import fnmatch
import re
from collections.abc import Iterable
from urllib.parse import unquote

from gateway.dialects import DIALECTS
from gateway.failures import Refusal
from gateway.settings import RouteSettings
from gateway.upstream.forwarding import Upstream

_DEPLOYMENT = re.compile(rb"/deployments/([^/]+)/")
_MODEL_METHOD = re.compile(rb"/models/([^/:]+):\w+$")


def _any_of(globs: Iterable[str]) -> re.Pattern[str] | None:
    patterns = [fnmatch.translate(glob) for glob in globs]
    return re.compile("|".join(patterns)) if patterns else None


class Route:
    def __init__(self, settings: RouteSettings) -> None:
        self.name = settings.name
        self.prefix = settings.prefix.encode()
        self.stream = settings.stream
        self.resume = settings.resume
        self.dialect = DIALECTS.get(settings.dialect)
        self.done = settings.done.encode() if settings.done else None
        self.models = _any_of(settings.models)
        self.upstream = Upstream(settings.upstreams[0], preserve_host=settings.preserve_host)
        self._stream_paths = _any_of(f"/{path.strip('/')}" for path in settings.stream_paths)

    def always_streams(self, rest: bytes) -> bool:
        """Whether `stream_paths` has this path, with or without the route's prefix."""
        paths = self._stream_paths
        return paths is not None and any(
            paths.match(path.rstrip(b"/").decode("latin-1") or "/") for path in (rest, self.prefix + rest)
        )


def below(prefix: bytes, path: bytes) -> bytes | None:
    """What follows the prefix, if the path starts with all of its segments."""
    rest = path[len(prefix) :]
    return rest if path.startswith(prefix) and rest[:1] in (b"", b"/") else None


class Router:
    def __init__(self, settings: list[RouteSettings]) -> None:
        self.routes = [Route(route) for route in settings]
        self._by_prefix: dict[bytes, list[Route]] = {}
        for route in sorted(self.routes, key=lambda route: -len(route.prefix)):
            self._by_prefix.setdefault(route.prefix, []).append(route)

    def by_path(self, path: bytes) -> tuple[list[Route], bytes]:
        """The routes with the longest matching prefix, and the rest of the path."""
        for prefix, routes in self._by_prefix.items():
            if (rest := below(prefix, path)) is not None:
                # A bare "/" is the upstream's URL itself, as its bare prefix is to any other route.
                return routes, b"" if path == b"/" else rest
        raise Refusal(404, "route_not_found", "No route of this gateway has a prefix that matches the path.")


def by_model(routes: list[Route], model: str | None) -> Route:
    for route in routes:
        if route.models is None or (model is not None and route.models.match(model)):
            return route
    if model is None:
        return routes[0]
    raise Refusal(404, "model_not_found", f"No route of this gateway takes the model {model[:128]!r}.")


def model_in_path(method: str, path: bytes) -> str | None:
    """Azure, Gemini and Vertex name the model in the path, and then ignore any in the body."""
    found = _DEPLOYMENT.search(path) or (_MODEL_METHOD.search(path) if method == "POST" else None)
    return unquote(found[1]) if found else None
