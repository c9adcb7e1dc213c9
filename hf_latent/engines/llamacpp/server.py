"""An OpenAI-style server for a GGUF export.

One thread runs the engine, a request at a time. Each request is checked beside it, so a bad one is refused at once.
"""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from jinja2 import TemplateError
from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from .completions import Completion, Json
from .requests import ChatRequest, CompletionRequest, Request
from .runner import LlamaCppEngine

# A body may have this many bytes, and so many more for each position of the context.
LEAST_BODY, BYTES_PER_POSITION = 2**18, 16


class CompletionResponse(Response):
    """Waits for the engine's thread, and gives the reply up as soon as its client has gone."""

    def __init__(self, completion: Completion, worker: ThreadPoolExecutor) -> None:
        super().__init__()
        self.completion, self.worker = completion, worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.completion.abandoned.set()

        watcher = asyncio.create_task(watch())
        try:
            if self.completion.request.stream:
                await StreamingResponse(self._events(), media_type="text/event-stream").stream_response(send)
            else:
                pieces = await asyncio.wrap_future(self.worker.submit(list, self.completion.pieces()))
                if not self.completion.abandoned.is_set():
                    await JSONResponse(self.completion.joined(pieces))(scope, receive, send)
        except ValueError as error:
            await _error(400, str(error))(scope, receive, send)
        finally:
            self.completion.abandoned.set()
            watcher.cancel()

    async def _events(self) -> AsyncIterator[str]:
        """The engine does not wait for a client that reads slowly."""
        completion, loop, ready = self.completion, asyncio.get_running_loop(), asyncio.Queue[Json | None]()

        def write() -> None:
            for piece in completion.pieces():
                loop.call_soon_threadsafe(ready.put_nowait, piece)

        done = asyncio.wrap_future(self.worker.submit(write))
        done.add_done_callback(lambda _: ready.put_nowait(None))
        while (piece := await ready.get()) is not None:
            yield _event(completion.head | {"choices": [piece]})
        if error := done.exception():
            yield _event(_described(str(error)))
        elif completion.request.stream_options.include_usage:
            yield _event(completion.head | {"choices": [], "usage": completion.usage})
        yield "data: [DONE]\n\n"


def create_app(engine: LlamaCppEngine, name: str, api_key: str | None = None) -> fastapi.FastAPI:
    worker, started = ThreadPoolExecutor(1), int(time.time())
    model = {"id": name, "object": "model", "created": started, "owned_by": "hf_latent"}

    async def admit(http: fastapi.Request) -> None:
        # Only a browser sends this, and it does so even for a page whose own name has been pointed at this address.
        if "origin" in http.headers:
            raise HTTPException(403, "this server takes no requests from web pages; call it from a program")
        given = http.headers.get("authorization", "").partition(" ")[2].strip()
        if api_key and not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
            raise HTTPException(401, "the API key is wrong or missing; send it as Authorization: Bearer KEY")

    async def complete(http: fastapi.Request, kind: type[Request]) -> Response:
        if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "send JSON, with the header Content-Type: application/json")
        body = await _read_body(http, LEAST_BODY + BYTES_PER_POSITION * engine.length)
        return CompletionResponse(await run_in_threadpool(_planned, engine, name, kind, body), worker)

    app = fastapi.FastAPI(openapi_url=None)
    routes = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(admit)])

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @routes.get("/models/{asked:path}")
    async def one_model(asked: str) -> Json:
        return model

    @routes.post("/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return await complete(http, ChatRequest)

    @routes.post("/completions")
    async def completions(http: fastapi.Request) -> Response:
        return await complete(http, CompletionRequest)

    @app.exception_handler(HTTPException)
    async def refuse(http: fastapi.Request, error: HTTPException) -> Response:
        return _error(error.status_code, error.detail)

    app.include_router(routes)
    return app


async def _read_body(http: fastapi.Request, most: int) -> bytes:
    """One that is too long is read to its end and not kept, since a client that is still sending reads no reply."""
    parts, size = [], 0
    async for part in http.stream():
        if (size := size + len(part)) <= most:
            parts.append(part)
    if size > most:
        raise HTTPException(413, f"the body has {size:,} bytes, but this server takes {most:,}; shorten the prompt")
    return b"".join(parts)


def _planned(engine: LlamaCppEngine, name: str, kind: type[Request], body: bytes) -> Completion:
    try:
        parsed = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from error
    try:
        return Completion(engine, name, kind.model_validate(parsed))
    except ValidationError as error:
        raise HTTPException(400, "; ".join(map(_describe, error.errors()[:5]))) from error
    except (ValueError, TemplateError) as error:
        raise HTTPException(400, str(error)) from error


def _describe(fault: ErrorDetails) -> str:
    where = ".".join(map(str, fault["loc"])) or "the request"
    return (
        f"{where} is not supported; leave it out" if fault["type"] == "extra_forbidden" else f"{where}: {fault['msg']}"
    )


def _described(message: str) -> Json:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}


def _error(status: int, message: str) -> Response:
    return JSONResponse(_described(message), status)


def _event(chunk: dict[str, Any]) -> str:
    return f"data: {json.dumps(chunk)}\n\n"
