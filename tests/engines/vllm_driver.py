"""Runs in vLLM's Python: `vllm_driver.py JOB RESULT`. The plugin is found by its entry point alone.

A job has the options of `LLM`, and rounds of requests that are sent together.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams


def describe(result):
    output = result.outputs[0]
    logprobs = [step[token].logprob for step, token in zip(output.logprobs or (), output.token_ids, strict=False)]
    found = {"tokens": list(output.token_ids), "logprobs": logprobs, "text": output.text, "end": output.finish_reason}
    return found | {
        "thoughts": output.thought_ids,
        "assessment": [output.confidence, output.unsure, output.unfamiliar, output.unfamiliar_reason],
        "cached": result.num_cached_tokens,
        "prompt": result.prompt_token_ids,
    }


def run_round(llm, prompts, params=None, preempt_at=(), abort=False, zero_latents=False, beams=None, choice=None):
    engine, core = llm.llm_engine, llm.llm_engine.engine_core.engine_core
    state = core.model_executor.driver_worker.worker.model_runner.model_state
    inputs = [{"prompt_token_ids": ids} for ids in prompts]
    if beams:
        return llm.beam_search(inputs, BeamSearchParams(beams, 2))
    structured = {"structured_outputs": StructuredOutputsParams(choice=choice)} if choice else {}
    sampling = SamplingParams(**{"temperature": 0, "max_tokens": 5} | (params or {}), **structured)
    for index, prompt in enumerate(inputs):
        engine.add_request(str(index), prompt, sampling)
    maker = state.modules.thinker or state.modules.codec.encoder
    hook = maker.register_forward_hook(lambda _, __, z: 0 * z if zero_latents else z)
    results, blocks, steps, preempted = {}, {}, 0, 0
    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step()}
        for name, request in core.scheduler.requests.items():
            blocks[name.partition("-")[0]] = [block.hex() for block in request.block_hashes]
        if (steps := steps + 1) in preempt_at:
            preempted += len(core.scheduler.running)
            core.scheduler.reset_prefix_cache(reset_running_requests=True)
            if abort:
                # The worker parks them before it hears of their end.
                core.model_executor.driver_worker.worker.model_runner.finish_requests(preempting(core.scheduler))
                assert state.preempted
                engine.abort_request(list(map(str, range(len(inputs)))))
    while core.scheduler.has_requests():
        engine.step()
    hook.remove()
    outputs = [] if abort else [describe(results[str(index)]) for index in range(len(inputs))]
    kept = len(state.slot_of) + len(state.preempted) + len(state.writing_chains) + len(core.scheduler.replies)
    are_masked = bool(state.compute_sample_logits(state.embeds[:1])[0, state.script.placeholder :].isneginf().all())
    found = {"outputs": outputs, "preempted": preempted, "kept": kept, "placeholders_are_masked": are_masked}
    return found | {
        "blocks": blocks,
        "dtype": str(state.dtype),
        "is_async": core.scheduler.scheduler_config.async_scheduling,
    }


def preempting(scheduler):
    return SimpleNamespace(finished_req_ids=set(), preempted_req_ids=set(scheduler.reset_preempted_req_ids))


if __name__ == "__main__":
    job, results = json.loads(Path(sys.argv[1]).read_text()), {}
    llm = LLM(**job["options"])
    for name, settings in job["rounds"].items():
        try:
            results[name] = run_round(llm, **settings)
        except VLLMValidationError as error:
            results[name] = {"refused": str(error)}
    Path(sys.argv[2]).write_text(json.dumps(results))
