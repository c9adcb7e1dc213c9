"""From an OpenAI request to its reply, as the pieces of a stream. A whole reply is those pieces joined."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from threading import Event
from typing import Any

from ...data.tool_calls import read_calls
from .context import Sampling
from .grammars import Tool
from .reply import Reply
from .requests import ChatRequest, CompletionRequest, Request
from .runner import LlamaCppEngine
from .text import ReplyText, stream_thoughts

Json = dict[str, Any]
# JSON has no infinity.
LEAST_LOGPROB = -9999.0


class Completion:
    """Making one makes every refusal, and does not need the engine to be free. `pieces` does."""

    def __init__(self, engine: LlamaCppEngine, name: str, request: Request) -> None:
        self.engine, self.request, self.is_chat = engine, request, isinstance(request, ChatRequest)
        self.abandoned, self.has_tools = Event(), False
        self.head = {"id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}", "created": int(time.time())}
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self.head |= {"model": name, "object": chat_object if self.is_chat else "text_completion"}
        asked = {item.name: value for item in fields(Sampling) if (value := getattr(request, item.name)) is not None}
        prompt, grammar = self._read(request)
        self.replies, self.generated, self.reasoned = [], 0, 0
        for index in range(request.n):
            asked["seed"] = None if request.seed is None else request.seed + index
            sampling = replace(engine.default_sampling(), **asked)
            options = {"reasoning": request.reasoning, "chunk_threshold": request.chunk_threshold}
            reply = engine.plan(prompt, request.max_tokens, sampling, **options)
            reply.grammar, reply.top_logprobs, reply.abandoned = grammar, request.likeliest or 0, self.abandoned
            self.replies.append(reply)

    def _read(self, request: Request) -> tuple[list[int], str | None]:
        """The prompt, and any grammar."""
        if isinstance(request, CompletionRequest):
            given: Any = request.prompt
            return given if given and isinstance(given[0], int) else self.engine.tokenizer(
                "".join(given)
            ).input_ids, None
        assert isinstance(request, ChatRequest)
        row = {"prompt": [message.for_template() for message in request.messages]}
        row["tools"] = [tool.model_dump() for tool in request.tools]
        (prompt,), no_parameters = self.engine.encoder.prompt_ids([row]), {"additionalProperties": False}
        tools = [
            Tool(one["name"], one.get("parameters") or no_parameters, bool(one.get("strict")))
            for one in request.callable
        ]
        if not tools and request.answer_schema is None:
            return prompt, None
        self.has_tools = bool(tools)
        calls_once = not request.parallel_tool_calls or not isinstance(request.tool_choice, str)
        return prompt, self.engine.grammars.compile(request.answer_schema, tools, request.must_call, calls_once)

    def pieces(self) -> Iterator[Json]:
        """The choices of a stream's chunks: each reply's in turn."""
        for index, reply in enumerate(self.replies):
            if self.abandoned.is_set():
                return
            if self.is_chat:
                yield self._piece(index, role="assistant")
            yield from self._write(index, reply)

    def _write(self, index: int, reply: Reply) -> Iterator[Json]:
        engine, count, has_ended = self.engine, 0, False
        for thought in stream_thoughts(engine.tokenizer, engine.think(reply), list(reply.layout.cue), engine.eos_ids):
            if thought and self.is_chat:
                yield self._piece(index, thought)
        # Under "auto", only the answer from the latents shows whether a chain follows.
        text = self._text_of(reply)
        for token in engine.answer(reply):
            count += 1
            if not (has_ended := token in engine.eos_ids) and any(new := text.add(token)):
                yield self._piece(index, *new) | self._logprobs(reply, text)
            if text.has_stopped:
                break
        rest, is_whole = text.finish(has_ended), (has_ended or text.has_stopped) and not reply.evidence.ran_out
        calls = [_tool_call(place, call) for place, call in enumerate(read_calls(text.calls))]
        self.generated += count + reply.evidence.thought_tokens
        self.reasoned += text.reasoning_tokens + reply.evidence.thought_tokens
        ending = {"finish_reason": "length" if not is_whole else "tool_calls" if calls else "stop"}
        piece = self._piece(index, *rest, tool_calls=calls) if calls else self._piece(index, *rest)
        yield piece | self._logprobs(reply, text) | ending | engine.assess(reply)._asdict()

    def _text_of(self, reply: Reply) -> ReplyText:
        """A chat's content is the answer alone. A completion's text is all that the model chose."""
        config, decode = self.engine.config, self.engine.tokenizer.decode
        text = ReplyText(self.engine.tokenizer, self.request.stop, strips=self.is_chat, has_tools=self.has_tools)
        if self.is_chat and reply.writes_chain:
            cue = decode(config.cue_ids or [])
            text.cue, text.opener = cue.strip() or cue, decode(config.think_open_ids or []).strip()
            text.cue_is_optional = not (config.reply_layout().cue_is_fed or reply.grammar)
            # What a grammar has written is the answer, whatever it says.
            text.first_cue_counts = bool(config.think_close_ids or reply.grammar)
        return text

    def _piece(self, index: int, reasoning: str = "", content: str = "", **others: object) -> Json:
        delta = {**others, "content": content, **({"reasoning_content": reasoning} if reasoning else {})}
        written = {"delta": delta} if self.is_chat else {"text": content}
        return {"index": index, **written, "logprobs": None, "finish_reason": None}

    def _logprobs(self, reply: Reply, text: ReplyText) -> Json:
        """Those of the content's tokens that have not been sent yet."""
        if self.request.likeliest is None:
            return {}

        def entry(token: int, logprob: float) -> Json:
            spelt = self.engine.grammars.bytes_of(token)
            return {"token": spelt.decode(errors="replace"), "logprob": max(logprob, LEAST_LOGPROB), "bytes": [*spelt]}

        places, found = text.take_new_tokens(), reply.evidence
        own = [entry(found.tokens[at], found.logprobs[at]) for at in places]
        tops = [[entry(*rival) for rival in reply.likeliest[at]] if reply.top_logprobs else [] for at in places]
        if self.is_chat:
            return {"logprobs": {"content": [one | {"top_logprobs": top} for one, top in zip(own, tops, strict=True)]}}
        columns = {"tokens": [one["token"] for one in own], "token_logprobs": [one["logprob"] for one in own]}
        columns["top_logprobs"] = [{one["token"]: one["logprob"] for one in reversed(top)} for top in tops]
        return {"logprobs": columns | {"text_offset": [text.starts[at] for at in places]}}

    @property
    def usage(self) -> Json:
        prompt = len(self.replies[0].prompt)
        counts = {"prompt_tokens": prompt, "completion_tokens": self.generated, "total_tokens": prompt + self.generated}
        return counts | {"completion_tokens_details": {"reasoning_tokens": self.reasoned}}

    def joined(self, pieces: Iterable[Json]) -> Json:
        choices: list[Json] = [{} for _ in self.replies]
        for piece in pieces:
            _add(choices[piece["index"]], piece)
        for choice in choices if self.is_chat else ():
            message = choice["message"] = choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
                message["content"] = message["content"] or None
        return self.head | {"choices": choices, "usage": self.usage}


def _tool_call(index: int, call: Json) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    # Mistral's templates take an id back only if it has nine letters or digits.
    return {"index": index, "id": uuid.uuid4().hex[:9], "type": "function", "function": function}


def _add(whole: Json, piece: Json) -> None:
    """Texts and lists grow, as a client of a stream makes them."""
    for name, value in piece.items():
        if isinstance(known := whole.get(name), dict):
            _add(known, value or {})
        else:
            whole[name] = known + value if isinstance(known, str | list) else value
