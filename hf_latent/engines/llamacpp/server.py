"""An OpenAI-style server for a GGUF export: llama-cpp-python's routes, queue, streaming and API key, around our runner.

Its own request models drop unknown fields and fill in samplers that nobody asked for, and a stream has its status
before the prompt is read. So each request is first checked and planned here, and its routes then call `ServedModel`.
"""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any
from unittest import mock

import fastapi
import torch
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from llama_cpp.server import app as stock
from llama_cpp.server.settings import ModelSettings, ServerSettings
from pydantic import ValidationError
from starlette_context import context

from ...model.generation.prompts import thinking_is_closed
from .context import Sampling
from .requests import ChatRequest, CompletionRequest, Request
from .runner import LlamaCppEngine, Reply
from .text import ReplyText, stream_thoughts

ROUTES: dict[str, type[Request]] = {"create_chat_completion": ChatRequest, "create_completion": CompletionRequest}
Chunk = dict[str, Any]


@dataclass
class Job:
    request: Request
    reply: Reply


class ServedModel:
    """Stands where the stock server expects a `Llama`. The arguments that it gets are unused: the `Job` has them."""

    def __init__(self, engine: LlamaCppEngine, name: str) -> None:
        self.engine, self.name = engine, name

    def plan(self, request: Request) -> Job:
        engine = self.engine
        if isinstance(request, ChatRequest):
            prompt = engine.encoder.prompt_ids([{"prompt": [message.for_template() for message in request.messages]}])[
                0
            ]
        else:
            assert isinstance(request, CompletionRequest)
            given: Any = request.prompt
            prompt = given if given and isinstance(given[0], int) else engine.tokenizer("".join(given))["input_ids"]
        asked = {item.name: value for item in fields(Sampling) if (value := getattr(request, item.name)) is not None}
        sampling = replace(engine.default_sampling(), **asked)
        options = {"reasoning": request.reasoning, "chunk_threshold": request.chunk_threshold}
        return Job(request, engine.plan(prompt, request.max_tokens, sampling, **options))

    def __call__(self, **unused: object) -> Iterator[Chunk] | JSONResponse:
        job: Job = context["job"]
        is_chat = isinstance(job.request, ChatRequest)
        head = {"id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}", "created": int(time.time())}
        head |= {"model": self.name, "object": "chat.completion" if is_chat else "text_completion"}
        if job.request.stream:
            return self._stream(job, head | ({"object": "chat.completion.chunk"} if is_chat else {}))
        reasonings, contents, endings = zip(*self._write(job), strict=True)
        ending, usage = endings[-1] or (None, None)
        choice = _choice(is_chat, "message", "".join(reasonings), "".join(contents), ending, role="assistant")
        # As a response, since the stock route's schema would drop the reasoning.
        return JSONResponse(head | {"choices": [choice], "usage": usage})

    create_completion = create_chat_completion = chat_handler = __call__

    def _stream(self, job: Job, head: Chunk) -> Iterator[Chunk]:
        is_chat, options = isinstance(job.request, ChatRequest), job.request.stream_options
        if is_chat:
            yield head | {"choices": [_choice(True, "delta", "", "", None, role="assistant")]}
        for reasoning, content, ending in self._write(job):
            if reasoning or content or ending:
                yield head | {"choices": [_choice(is_chat, "delta", reasoning, content, ending and ending[0])]}
            if ending and options and options.include_usage:
                yield head | {"choices": [], "usage": ending[1]}

    def _write(self, job: Job) -> Iterator[tuple[str, str, tuple[Chunk, Chunk] | None]]:
        """New reasoning and new content. The last also has the fields that end a choice, and the usage."""
        engine, reply, count, has_ended = self.engine, job.reply, 0, False
        for thought in stream_thoughts(engine.tokenizer, engine.think(reply), list(reply.layout.cue), engine.eos_ids):
            yield thought if isinstance(job.request, ChatRequest) else "", "", None
        # Under "auto", only the answer from the latents shows whether a chain follows.
        text = self._text_of(job)
        for token in engine.answer(reply):
            count += 1
            if not (has_ended := token in engine.eos_ids):
                yield *text.add(token), None
            if text.has_stopped:
                break
        thought_tokens, ran_out = reply.evidence.thought_tokens, reply.evidence.ran_out
        rest, prompt, count = text.finish(has_ended), len(reply.prompt), count + thought_tokens
        usage: Chunk = {"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}
        usage["completion_tokens_details"] = {"reasoning_tokens": text.reasoning_tokens + thought_tokens}
        reason = "stop" if (has_ended or text.has_stopped) and not ran_out else "length"
        yield *rest, ({"finish_reason": reason, **engine.assess(reply)._asdict()}, usage)

    def _text_of(self, job: Job) -> ReplyText:
        """A chat's content is the answer alone. A completion's text is all that the model chose."""
        config, reply, decode = self.engine.config, job.reply, self.engine.tokenizer.decode
        text = ReplyText(self.engine.tokenizer, job.request.stops, strips=isinstance(job.request, ChatRequest))
        writes_chain = reply.used_chain or reply.options.reasoning in ("explicit", "mixed")
        if text.strips and writes_chain and not thinking_is_closed(config, torch.tensor([reply.prompt])):
            cue = decode(config.cue_ids or [])
            text.cue, text.opener = cue.strip() or cue, decode(config.think_open_ids or []).strip()
            text.cue_is_optional = not config.reply_layout().cue_is_fed
        return text


def _choice(is_chat: bool, key: str, reasoning: str, content: str, ending: Chunk | None, **others: str) -> Chunk:
    message = {**others, "content": content, **({"reasoning_content": reasoning} if reasoning else {})}
    return {"index": 0, **({key: message} if is_chat else {"text": content}), "finish_reason": None} | (ending or {})


def create_app(engine: LlamaCppEngine, name: str, api_key: str | None = None) -> fastapi.FastAPI:
    model = ServedModel(engine, name)
    # By default the stock server ends a stream, as if it were complete, whenever another request arrives.
    settings = ServerSettings(api_key=api_key, interrupt_requests=False)
    with mock.patch.object(stock.LlamaProxy, "load_llama_from_model_settings", return_value=model):
        app = stock.create_app(server_settings=settings, model_settings=[ModelSettings(model=name)])

    async def admit(http: fastapi.Request, bearer: Annotated[Any, fastapi.Depends(stock.bearer_scheme)]) -> None:
        await stock.authenticate(settings, bearer)
        if (route := http.scope["route"].name) == "get_models":
            return
        if route not in ROUTES:
            raise fastapi.HTTPException(
                404, "this server has only /v1/chat/completions, /v1/completions and /v1/models"
            )
        if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise fastapi.HTTPException(415, "send JSON, with the header Content-Type: application/json")
        try:
            body = await http.json()
            context["job"] = job = model.plan(ROUTES[route].model_validate(body))
        except ValidationError as error:
            raise fastapi.HTTPException(400, "; ".join(map(_describe, error.errors()))) from error
        except (ValueError, TemplateError) as error:
            raise fastapi.HTTPException(400, str(error)) from error
        # The stock route parses this very dict next, and needs no more of it than this.
        body.clear()
        body |= {"messages": [], "prompt": "", "stream": bool(job.request.stream)}

    async def as_openai_error(http: fastapi.Request, error: Any) -> JSONResponse:
        details = {"message": error.detail, "type": "invalid_request_error", "param": None, "code": None}
        return JSONResponse({"error": details}, error.status_code)

    async def refuse_broken_json(http: fastapi.Request, error: Exception) -> JSONResponse:
        return await as_openai_error(http, fastapi.HTTPException(400, f"the body is not JSON: {error}"))

    # The stock route parses the body before `admit` runs, and lets these errors through.
    for kind in (json.JSONDecodeError, UnicodeDecodeError):
        app.add_exception_handler(kind, refuse_broken_json)
    app.dependency_overrides[stock.authenticate] = admit
    app.add_exception_handler(fastapi.HTTPException, as_openai_error)
    return app


def _describe(fault: Any) -> str:
    where = ".".join(map(str, fault["loc"])) or "the request"
    return (
        f"{where} is not supported; leave it out" if fault["type"] == "extra_forbidden" else f"{where}: {fault['msg']}"
    )
