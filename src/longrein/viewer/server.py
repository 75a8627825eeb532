"""The viewer's routes: its files, and JSON for each view."""

import asyncio
import hashlib
import importlib.util
import ipaddress
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import BaseModel, ValidationError

from longrein.core.chat import dump_json
from longrein.core.errors import InputError, JobError, describe_invalid
from longrein.runs.folder import RunFolder
from longrein.runs.images import ImageFolder
from longrein.system.serving import serving
from longrein.viewer.comparison import comparison
from longrein.viewer.curves import curves
from longrein.viewer.episode import whole_episode
from longrein.viewer.episodes import EpisodeQuery, episodes, group
from longrein.viewer.grid import GridQuery, grid
from longrein.viewer.queries import Int64, Json
from longrein.viewer.state import state
from longrein.viewer.summary import summary_of

_STATIC = Path(__file__).with_name("static")
_HEADERS = {
    # Even if a model's text were taken for markup, it could run nothing and fetch nothing. Plotly sets styles inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _Named(BaseModel):
    id: Int64


async def serve_viewer(paths: Sequence[Path], host: str, port: int | None, announce: Callable[[str], None]) -> None:
    """Serve until cancelled. With no port given, it takes 8642, or a free port if that one is in use."""
    async with AsyncExitStack() as stack:
        try:
            announce(await stack.enter_async_context(open_viewer(paths, host, 8642 if port is None else port)))
        except JobError:
            announce(await stack.enter_async_context(open_viewer(paths, host, port or 0)))
        await asyncio.Event().wait()


@asynccontextmanager
async def open_viewer(paths: Sequence[Path], host: str, port: int) -> AsyncIterator[str]:
    """Serve the viewer during the block, and give its URL. Raises InputError for a folder that is not a run."""
    runs = {_key(run): run for run in (RunFolder(path).readable() for path in paths)}
    files = {"": _STATIC / "index.html", "plotly.js": _plotly(), **{path.name: path for path in _STATIC.iterdir()}}

    async def file(request: web.Request) -> web.StreamResponse:
        return web.FileResponse(path) if (path := files.get(request.match_info["name"])) else web.Response(status=404)

    async def view(request: web.Request) -> web.Response:
        query = {key: value for key, value in request.query.items() if value}
        try:
            answer = await asyncio.to_thread(lambda: dump_json(_answer(runs, request.match_info["view"], query)))
            return web.json_response(body=answer)
        except ValidationError as error:
            return web.Response(status=400, text=describe_invalid(error))
        except (ValueError, LookupError, OverflowError, JobError) as error:
            return web.Response(status=400, text=str(error))

    async def image(request: web.Request) -> web.StreamResponse:
        try:
            path = ImageFolder(_run(runs, request.query.get("run") or None).path).path_of(request.match_info["hash"])
        except (ValueError, JobError) as error:
            return web.Response(status=404, text=str(error))
        return web.FileResponse(path, headers={"Content-Type": f"image/{path.suffix[1:]}"})

    app = web.Application(middlewares=[_guard(host)])
    app.router.add_get("/api/{view}", view)
    app.router.add_get("/images/{hash:[0-9a-f]{64}}", image)
    app.router.add_get("/{name:[^/]*}", file)
    async with serving(app, host, port) as url:
        yield f"{url}/"


def _key(run: RunFolder) -> str:
    """An address names a run by its folder, so it means the same run to a viewer that is started with others."""
    return hashlib.sha256(os.fsencode(run.path.resolve())).hexdigest()[:8]


def _answer(runs: Mapping[str, RunFolder], view: str, query: Mapping[str, str]) -> Any:
    if view == "runs":
        names = _names([run.path for run in runs.values()])
        return [{"key": key, "name": name, **_state_of(runs[key])} for key, name in zip(runs, names, strict=True)]
    run = _run(runs, query.get("run"))
    if view == "comparison":
        return comparison(run, _run(runs, query.get("other")))
    with run.reading() as database:
        match view:
            case "state":
                return state(run, database)
            case "summary":
                return summary_of(run, database)
            case "curves":
                return curves(run, database)
            case "grid":
                return grid(database, GridQuery.model_validate(query))
            case "episodes":
                return episodes(database, EpisodeQuery.model_validate(query))
            case "group":
                return group(database, _Named.model_validate(query).id)
            case "episode":
                return whole_episode(run, database, _Named.model_validate(query).id)
    raise ValueError(f"there is no view {view}")


def _run(runs: Mapping[str, RunFolder], key: str | None) -> RunFolder:
    """The default is the first run."""
    if key is None:
        return next(iter(runs.values()))
    if key not in runs:
        raise ValueError(f"there is no run {key}")
    return runs[key]


def _state_of(run: RunFolder) -> Json:
    """A run that cannot be read does not keep the others from being shown."""
    try:
        with run.reading() as database:
            return state(run, database)
    except (InputError, JobError, OSError) as error:
        return {"status": "unreadable", "error": str(error)}


def _names(paths: Sequence[Path]) -> list[str]:
    """Name each run by as much of its path as tells it apart from the others."""
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-length:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names


def _plotly() -> Path:
    """The library's own package has its script, so no network is needed."""
    spec = importlib.util.find_spec("plotly")
    if not (spec and spec.origin):
        raise JobError("the viewer needs plotly: run `pip install plotly`")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"


def _guard(host: str) -> Middleware:
    """A page on the web can have its own name resolve to loopback, and would then be free to read the runs."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_loopback(host) and not _is_loopback(request.url.host or ""):
            raise web.HTTPForbidden(text="Open the viewer as localhost. Behind a proxy, start it with --host 0.0.0.0.")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    return guard


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
