"""Readable thoughts on their way from the scheduler to the client, and a request's `chunk_threshold` on its way in.

Thoughts are no output tokens, so `stop`, `max_tokens`, grammars and logprobs are about the answer alone. vLLM has no
hook for that, so a few of its methods are wrapped. Other models' requests pass through them unchanged.
"""

import functools
import json
from collections.abc import AsyncIterator
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from ...model.readable.text import read_thoughts
from ...model.text.tokenizer import eos_ids
from .script import THOUGHTS, script_of

# vLLM's name for a message's reasoning, and the one that most clients read.
FIELDS = ("reasoning", "reasoning_content")
EVENT = "data: "


@functools.cache
def carry_thoughts() -> None:
    _add_to_outputs()
    _add_to_chats()
    for kind in (ChatCompletionRequest, CompletionRequest):
        kind.to_sampling_params = _with_threshold(kind.to_sampling_params)


def _with_threshold(stock: Any) -> Any:
    def to_sampling_params(request: Any, *args: Any, **kwargs: Any) -> Any:
        if (threshold := getattr(request, "chunk_threshold", None)) is not None:
            request.vllm_xargs = (request.vllm_xargs or {}) | {"chunk_threshold": threshold}
        return stock(request, *args, **kwargs)

    return to_sampling_params


def _add_to_outputs() -> None:
    """Each `CompletionOutput` gets `thought_ids`, the tokens of each latent."""
    process_outputs, new_output = OutputProcessor.process_outputs, RequestState._new_completion_output

    def keeping_thoughts(processor: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if THOUGHTS in (output.kv_transfer_params or ()):
                chunks, output.kv_transfer_params = output.kv_transfer_params[THOUGHTS], None
                if state := processor.request_states.get(output.request_id):
                    state.thought_ids = chunks
        return process_outputs(processor, outputs, *args, **kwargs)

    def with_thoughts(state: Any, *args: Any, **kwargs: Any) -> Any:
        output = new_output(state, *args, **kwargs)
        output.thought_ids = getattr(state, "thought_ids", [])
        return output

    OutputProcessor.process_outputs, RequestState._new_completion_output = keeping_thoughts, with_thoughts


def _add_to_chats() -> None:
    whole, streamed = (
        OpenAIServingChat.chat_completion_full_generator,
        OpenAIServingChat.chat_completion_stream_generator,
    )

    async def reading(server: Any, request: Any, results: Any, unsent: dict[int, str]) -> AsyncIterator[Any]:
        """`results`, while each choice's chain goes into `unsent`, once."""
        seen = set()
        async for result in results:
            for output in result.outputs if request.include_reasoning else ():
                if getattr(output, "thought_ids", None) and output.index not in seen:
                    seen.add(output.index)
                    script, tokenizer = script_of(server.model_config), server.renderer.tokenizer
                    ends = script.config.cue_ids or [], eos_ids(script.generation_config)
                    unsent[output.index] = "".join(read_thoughts(tokenizer, output.thought_ids, *ends)).strip()
            yield result

    async def whole_with_thoughts(server: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        unsent: dict[int, str] = {}
        response = await whole(server, request, reading(server, request, results, unsent), *args, **kwargs)
        for choice in getattr(response, "choices", ()):
            for name in FIELDS if unsent.get(choice.index) else ():
                setattr(choice.message, name, unsent[choice.index])
        return response

    async def streamed_with_thoughts(
        server: Any, request: Any, results: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[str]:
        unsent: dict[int, str] = {}
        async for event in streamed(server, request, reading(server, request, results, unsent), *args, **kwargs):
            if unsent and event.startswith(EVENT + "{"):
                chunk = json.loads(event.removeprefix(EVENT))
                for choice in chunk.get("choices", ()):
                    choice["delta"] |= dict.fromkeys(FIELDS, text) if (text := unsent.pop(choice["index"], "")) else {}
                event = f"{EVENT}{json.dumps(chunk)}\n\n"
            yield event

    OpenAIServingChat.chat_completion_full_generator = whole_with_thoughts
    OpenAIServingChat.chat_completion_stream_generator = streamed_with_thoughts
