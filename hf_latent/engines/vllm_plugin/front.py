"""A reply's thoughts, confidence and flags on their way to the client, and a request's `chunk_threshold` on its way in.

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
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.outputs import RequestOutput
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from ...model.readable.text import read_thoughts
from ...model.text.tokenizer import eos_ids
from ...model.trust.evidence import Assessment
from . import ARCHITECTURES
from .script import FINDINGS, script_of

# vLLM's name for a message's reasoning, and the one that most clients read.
FIELDS = ("reasoning", "reasoning_content")
EVENT = "data: "


@functools.cache
def carry_findings() -> None:
    _add_to_outputs()
    _add_to_chats()
    _add_to_completions()
    for kind in (ChatCompletionRequest, CompletionRequest):
        kind.to_sampling_params = _with_threshold(kind.to_sampling_params)


def _with_threshold(stock: Any) -> Any:
    def to_sampling_params(request: Any, *args: Any, **kwargs: Any) -> Any:
        if (threshold := getattr(request, "chunk_threshold", None)) is not None:
            request.vllm_xargs = (request.vllm_xargs or {}) | {"chunk_threshold": threshold}
        return stock(request, *args, **kwargs)

    return to_sampling_params


def _add_to_outputs() -> None:
    """Each `CompletionOutput` gets `thought_ids`, the tokens of each latent, and the fields of an `Assessment`."""
    process_outputs, new_output = OutputProcessor.process_outputs, RequestState._new_completion_output

    def keeping_findings(processor: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if FINDINGS in (output.kv_transfer_params or ()):
                findings, output.kv_transfer_params = output.kv_transfer_params[FINDINGS], None
                if state := processor.request_states.get(output.request_id):
                    state.findings = getattr(state, "findings", {"thought_ids": []}) | findings
        return process_outputs(processor, outputs, *args, **kwargs)

    def with_findings(state: Any, *args: Any, **kwargs: Any) -> Any:
        output, findings = new_output(state, *args, **kwargs), getattr(state, "findings", {})
        vars(output).update(findings)
        if findings.get("ran_out") and output.finish_reason == "stop":
            output.finish_reason = "length"
        return output

    # A client that reads more slowly than the engine writes gets several outputs merged into the first.
    def merging_findings(merged: Any, newer: Any, *args: Any, **kwargs: Any) -> None:
        add(merged, newer, *args, **kwargs)
        own = {output.index: output for output in merged.outputs}
        for output in newer.outputs:
            vars(own[output.index]).update(_assessment(output))

    add, RequestOutput.add = RequestOutput.add, merging_findings
    OutputProcessor.process_outputs, RequestState._new_completion_output = keeping_findings, with_findings


def _assessment(output: Any) -> dict[str, Any]:
    return {name: getattr(output, name) for name in Assessment._fields if hasattr(output, name)}


async def _with_findings(
    events: AsyncIterator[str], outputs: dict[int, Any], thoughts: dict[int, str]
) -> AsyncIterator[str]:
    """`events`, in which a choice's first has its `thoughts`, and its last the assessment of its entry in `outputs`."""
    async for event in events:
        if (thoughts or any(output.finished() for output in outputs.values())) and event.startswith(EVENT + "{"):
            chunk = json.loads(event.removeprefix(EVENT))
            for choice in chunk.get("choices", ()):
                if text := thoughts.pop(choice["index"], ""):
                    choice["delta"] |= dict.fromkeys(FIELDS, text)
                choice |= _assessment(outputs.get(choice["index"])) if choice.get("finish_reason") else {}
            event = f"{EVENT}{json.dumps(chunk)}\n\n"
        yield event


def _assign(target: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(target, name, value)


def _add_to_chats() -> None:
    serving = OpenAIServingChat
    whole, streamed = serving.chat_completion_full_generator, serving.chat_completion_stream_generator

    async def reading(
        server: Any, request: Any, results: Any, outputs: dict[int, Any], thoughts: dict[int, str]
    ) -> AsyncIterator[Any]:
        """`results`, while each choice's latest output goes into `outputs`, and its chain into `thoughts`, once."""
        has_latents, begun = server.model_config.architecture in ARCHITECTURES.values(), set[int]()
        async for result in results:
            # The space after the cue is no part of the answer.
            for output in (output for output in result.outputs if has_latents and output.index not in begun):
                output.text = output.text.lstrip()
                begun |= {output.index} if output.text and request.stream else set()
            for output in (output for output in result.outputs if _assessment(output)):
                if output.thought_ids and request.include_reasoning and output.index not in outputs:
                    script, tokenizer = script_of(server.model_config), server.renderer.tokenizer
                    ends = script.config.cue_ids or [], eos_ids(script.generation_config)
                    thoughts[output.index] = "".join(read_thoughts(tokenizer, output.thought_ids, *ends)).strip()
                outputs[output.index] = output
            yield result

    async def whole_with_findings(server: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        outputs, thoughts = dict[int, Any](), dict[int, str]()
        response = await whole(server, request, reading(server, request, results, outputs, thoughts), *args, **kwargs)
        for choice in getattr(response, "choices", ()):
            _assign(choice, _assessment(outputs.get(choice.index)))
            _assign(choice.message, dict.fromkeys(FIELDS, text) if (text := thoughts.get(choice.index)) else {})
        return response

    def streamed_with_findings(server: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        found = dict[int, Any](), dict[int, str]()
        return _with_findings(
            streamed(server, request, reading(server, request, results, *found), *args, **kwargs), *found
        )

    serving.chat_completion_full_generator = whole_with_findings
    serving.chat_completion_stream_generator = streamed_with_findings


def _add_to_completions() -> None:
    serving = OpenAIServingCompletion
    whole, streamed = serving.request_output_to_completion_response, serving.completion_stream_generator

    def whole_with_findings(server: Any, results: list[Any], *args: Any, **kwargs: Any) -> Any:
        response = whole(server, results, *args, **kwargs)
        outputs = (output for result in results for output in result.outputs)
        for choice, output in zip(response.choices, outputs, strict=True):
            _assign(choice, _assessment(output))
        return response

    def streamed_with_findings(server: Any, request: Any, inputs: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        outputs: dict[int, Any] = {}

        async def reading() -> AsyncIterator[Any]:
            async for prompt, result in results:
                own = (output for output in result.outputs if _assessment(output))
                outputs.update({prompt * (request.n or 1) + output.index: output for output in own})
                yield prompt, result

        return _with_findings(streamed(server, request, inputs, reading(), *args, **kwargs), outputs, {})

    serving.request_output_to_completion_response = whole_with_findings
    serving.completion_stream_generator = streamed_with_findings
