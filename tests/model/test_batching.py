"""Continuous batching gives the tokens of `generate`."""

import functools
import gc
import random

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

from hf_latent.model.batching.request import LatentRequest, RequestLatentState

from ..helpers import FAMILIES, assert_close, latent_model, run_outside, with_random_halting, with_random_lora

RNG = random.Random(0)
SYSTEM = [RNG.randrange(3, 20) for _ in range(12)]
# Half share a system prompt, two are equal, and one is a prefix of another.
PROMPTS = [SYSTEM * (index % 2) + [RNG.randrange(3, 20) for _ in range(1 + index * 2)] for index in range(6)]
PROMPTS += [PROMPTS[3], SYSTEM]
WAYS = [
    {},
    {"halt_threshold": 0.5},
    {"latent_iterations": 3},
    {"reasoning": "auto", "min_confidence": 4e-6},
    {"reasoning": "auto", "min_confidence": 4e-6, "halt_threshold": 0.5},
    {"reasoning": "explicit"},
    {"reasoning": "mixed", "num_latent_steps": 1},
]
ENGINES = {
    "roomy": {"num_blocks": 400},
    "chunked": {"num_blocks": 400, "max_batch_tokens": 7, "scheduler_type": "prefill_first"},
    "preempting": {"num_blocks": 14, "safety_margin": 0.0},
}


def engine(**options):
    return ContinuousBatchingConfig(**{"page_size": 4, "num_blocks": 400, "return_logprobs": True, **options})


def options(**changes):
    return GenerationConfig(**{"max_new_tokens": 4, "do_sample": False, "eos_token_id": -1, **changes})


def alone(model, prompt, way):
    ids = torch.tensor([prompt])
    fixed = {"max_new_tokens": 4, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **fixed, **way)
    return {
        "tokens": output.sequences[0, len(prompt) :].tolist(),
        "logprobs": torch.cat(output.logits).log_softmax(-1).amax(-1),
        "latents": int(output.latent_counts),
        "used_chain": bool(output.get("used_chain", False)),
    }


@functools.cache
def model_and_answers(family):
    model = with_random_halting(family)
    cases = [
        (prompt, WAYS[(index + turn) % len(WAYS)])
        for turn in range(len(WAYS))
        for index, prompt in enumerate(PROMPTS[turn % 2 :: 2])
    ]
    return model, [(prompt, way, alone(model, prompt, way)) for prompt, way in cases]


def assert_answers(output, prompt, expected):
    assert (output.error, output.prompt_ids, output.generated_tokens) == (None, prompt, expected["tokens"])
    assert (output.latent_count, output.used_chain) == (expected["latents"], expected["used_chain"])
    assert_close(torch.tensor(output.logprobs[-4:]), expected["logprobs"], 2e-3)


def finished(manager, count):
    results = {}
    while len(results) < count:
        output = manager.get_result(timeout=60)
        if output.is_finished():
            results[output.request_id] = output
    return results


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt_neox"])
def test_requests_that_reason_in_every_way_share_batches_and_get_the_tokens_of_generate(family, kind, monkeypatch):
    (model, cases), preempted = model_and_answers(family), []
    restart = LatentRequest.create_equivalent_initial_request
    monkeypatch.setattr(
        LatentRequest, "create_equivalent_initial_request", lambda one: preempted.append(1) or restart(one)
    )
    # With only sliding layers, a request never needs more than its window.
    tight = {"page_size": 4, "num_blocks": 3} if (family, kind) == ("mistral", "preempting") else {}
    with model.continuous_batching_context_manager(
        options(), continuous_batching_config=engine(**ENGINES[kind] | tight)
    ) as manager:
        with manager.pause():
            ids = [manager.add_request(prompt, **way) for prompt, way, _ in cases]
        results = finished(manager, len(ids))
    for request_id, (prompt, _, expected) in zip(ids, cases, strict=True):
        assert_answers(results[request_id], prompt, expected)
    assert bool(preempted) == (kind == "preempting" and family != "mistral")
    assert kind != "roomy" or family == "mistral" or manager.current_batch < 30
    assert model.backbone.config._attn_implementation == "sdpa"


def test_the_cases_halt_at_several_counts_and_fall_back_in_part():
    cases = model_and_answers("llama")[1]
    assert len({one["latents"] for _, way, one in cases if "halt_threshold" in way}) > 1
    assert {one["used_chain"] for _, way, one in cases if "min_confidence" in way} == {True, False}


@pytest.mark.parametrize("way", WAYS[:4], ids=str)
def test_a_shared_prefix_is_not_read_again_and_never_reaches_into_the_latents(way):
    model, fed = with_random_halting(), []
    expected = alone(model, SYSTEM, way)
    with model.continuous_batching_context_manager(options(**way), continuous_batching_config=engine()) as manager:
        model.backbone.model.layers[0].register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
        totals = []
        for _ in range(2):
            request_id = manager.add_request(SYSTEM)
            assert_answers(finished(manager, 1)[request_id], SYSTEM, expected)
            totals.append(sum(fed) - sum(totals))
    assert totals[0] - totals[1] == len(SYSTEM)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generate_batch_takes_the_settings_with_lora_and_padded_shapes(attention):
    model = with_random_lora(with_random_halting("qwen3"))
    model.backbone.set_attn_implementation(attention)
    # Compiling makes the engine pad each batch, as for CUDA graphs.
    padded = engine(max_batch_tokens=64, decode_compile_config=CompileConfig(backend="eager", mode=None, dynamic=True))
    with torch.compiler.set_stance("force_eager"):
        outputs = model.generate_batch(PROMPTS, options(), padded, halt_threshold=0.5)
    for prompt, output in zip(PROMPTS, outputs.values(), strict=True):
        assert_answers(output, prompt, alone(model, prompt, {"halt_threshold": 0.5}))


def test_a_kept_manager_takes_each_calls_own_settings():
    model = with_random_halting()
    for way in WAYS[1], WAYS[5], WAYS[0]:
        (output,) = model.generate_batch([SYSTEM], options(), engine(), persistent_manager=True, **way).values()
        assert_answers(output, SYSTEM, alone(model, SYSTEM, way))
    model.destroy_cached_continuous_batching_manager()


def test_a_kept_manager_never_answers_from_other_weights_or_with_an_earlier_calls_sampling():
    model = with_random_lora(with_random_halting())

    def check(generation=None):
        (output,) = model.generate_batch([SYSTEM], generation or options(), engine(), persistent_manager=True).values()
        if generation is None:
            assert_answers(output, SYSTEM, alone(model, SYSTEM, {}))
        return model._cached_continuous_batching_manager

    first = check()
    model.backbone.model.layers[0].self_attn.v_proj.weight.data.mul_(-1)
    assert check() is first
    with model.disable_adapter():
        check()
    assert check(options(do_sample=True, temperature=50.0)) is model.init_continuous_batching()
    check()
    model.destroy_cached_continuous_batching_manager()


def test_a_window_that_a_family_leaves_to_its_mask_is_applied_and_the_trial_would_notice(monkeypatch):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "intermediate_size": 16}
    base = experts | {
        "num_key_value_heads": 4,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 4,
    }
    model, prompt = latent_model("qwen2_moe", base=base | {"shared_expert_intermediate_size": 8}), SYSTEM * 5
    (output,) = model.generate_batch([prompt], options(), engine()).values()
    assert_answers(output, prompt, alone(model, prompt, {}))
    assert model.config.text_config.sliding_window == 24
    model.batching_trials.clear()
    monkeypatch.setattr("hf_latent.model.batching.attention._window", lambda *_: None)
    with pytest.raises(ValueError, match="did not get the logits"):
        model.generate_batch([prompt], options(), engine())


@pytest.mark.parametrize(
    "given",
    [{"max_length": 15}, {"max_new_tokens": 4, "suppress_tokens": list(range(2, 250))}, {"max_new_tokens": 3}],
    ids=list,
)
def test_an_option_of_generate_is_honoured_as_a_keyword_and_in_a_config(given):
    model = latent_model()
    expected = model.generate(torch.tensor([SYSTEM]), **given)[0, len(SYSTEM) :].tolist()
    for outputs in (model.generate_batch([SYSTEM], **given), model.generate_batch([SYSTEM], GenerationConfig(**given))):
        assert [output.generated_tokens for output in outputs.values()] == [expected]


def test_top_k_is_that_of_generate_and_none_turns_it_off():
    model, hot = latent_model(), {"max_new_tokens": 1, "do_sample": True, "temperature": 1e3}
    counts = [
        len({output.generated_tokens[0] for output in model.generate_batch([[3]] * 100, **hot, **given).values()})
        for given in ({}, {"top_k": None})
    ]
    assert counts[0] <= 50 < counts[1]


def test_an_option_that_only_speeds_generate_up_does_not_stop_the_engine():
    model = latent_model()
    expected = alone(model, SYSTEM, {})
    model.generation_config.update(cache_implementation="static", prompt_lookup_num_tokens=3)
    assert_answers(*model.generate_batch([SYSTEM], options(), engine()).values(), SYSTEM, expected)


def test_sampling_can_be_asked_for_by_keyword():
    outputs = latent_model().generate_batch([SYSTEM] * 4, max_new_tokens=4, do_sample=True, temperature=50.0)
    assert len({tuple(output.generated_tokens) for output in outputs.values()}) == 4


@pytest.mark.parametrize("way", [WAYS[1], WAYS[2], {"reasoning": "auto", "min_confidence": 1}], ids=str)
def test_samples_have_the_probabilities_of_the_latent_model(way):
    model = with_random_halting()
    sampling = options(do_sample=True, top_k=0, num_return_sequences=3)
    outputs = model.generate_batch(PROMPTS[:3], sampling, engine(seed=0), **way).values()
    assert len({tuple(output.generated_tokens) for output in outputs}) > 6
    for output in outputs:
        prompt, tokens = torch.tensor([output.prompt_ids]), torch.tensor([output.generated_tokens])
        expected = model.score(prompt, tokens, **({"reasoning": "explicit"} if output.used_chain else way)).logprobs
        assert_close(torch.tensor([output.logprobs]), expected.detach(), 2e-3)


@pytest.mark.parametrize("way", [{}, {"reasoning": "auto", "min_confidence": 1}], ids=str)
def test_a_thinking_model_streams_its_tags_and_then_each_token(way):
    model = with_random_halting(cue_ids=[20, 21], think_open_ids=[19], think_close_ids=[20])
    expected = alone(model, SYSTEM, way)
    with model.continuous_batching_context_manager(options(), continuous_batching_config=engine()) as manager:
        outputs = list(manager.request_id_iter(manager.add_request(SYSTEM, streaming=True, **way)))
    assert_answers(outputs[-1], SYSTEM, expected)
    assert [one.generated_tokens for one in outputs[:-1]] == [expected["tokens"][:-left] for left in (3, 2, 1)]


@pytest.mark.slow
def test_a_thousand_requests_with_some_cancelled_and_some_too_long_leave_nothing_behind():
    (model, cases), wanted, refused = model_and_answers("llama"), {}, 0
    with model.continuous_batching_context_manager(options(), continuous_batching_config=engine()) as manager:
        for number in range(1000):
            prompt, way, expected = cases[number % len(cases)]
            if number % 20 == 0:
                with pytest.raises(ValueError, match="position limit is 128"):
                    manager.add_request([5] * 125)
                refused += 1
            else:
                wanted[manager.add_request(prompt, **way)] = prompt, expected
        results, cancelled = {}, set()
        while wanted.keys() - results.keys() - cancelled:
            results |= finished(manager, 1)
            if len(results) % 100 == 1:
                with manager.pause():
                    scheduler = manager.batch_processor.scheduler
                    for request_id in [*scheduler.active_requests][::20] + [*scheduler.waiting_requests][:3]:
                        manager.cancel_request(request_id)
                        cancelled.add(request_id)
        with manager.pause():
            cache = manager.batch_processor.cache
            cache.evict_cached_blocks()
            assert not manager.batch_processor.has_pending_requests() and cache.compute_free_capacity() == 1
        # The engine keeps its last batch until the next.
        manager.batch_processor.inputs_and_outputs.requests_in_batch.clear()
        gc.collect()
        assert not [one for one in gc.get_objects() if type(one) is RequestLatentState]
    assert (
        refused == 50
        and len(results.keys() | cancelled) == 950
        and len(results) > 600
        and len(cancelled - results.keys()) > 30
    )
    for request_id, output in results.items():
        assert_answers(output, *wanted[request_id])


def test_an_answer_is_cut_at_the_position_limit_as_in_generate():
    model = latent_model("gpt2", base={"max_position_embeddings": 20})
    (output,) = model.generate_batch([[3, 4]], options(max_new_tokens=50)).values()
    assert (
        output.generated_tokens
        == model.generate(torch.tensor([[3, 4]]), max_new_tokens=50, eos_token_id=None)[0, 2:].tolist()
    )


@pytest.mark.parametrize("family", ["gpt_neox", "bloom", "lfm2", "llama4_text", "gemma2"])
def test_a_family_that_the_engine_cannot_run_is_refused_by_name(family):
    model = latent_model(family, base={"head_dim": 8, "intermediate_size": 48} if family == "gemma2" else None)
    with pytest.raises(ValueError, match=f"continuous batching cannot run {family}"):
        model.generate_batch([[3, 4]])


def test_a_family_that_the_engine_runs_wrongly_is_refused():
    model = latent_model("llama").train()
    model.backbone.model.layers[0].register_forward_hook(
        lambda _, args, kwargs, output: output.flip(-1) if "read_index" in kwargs else output, with_kwargs=True
    )
    with pytest.raises(ValueError, match="llama: a trial request did not get the logits"):
        model.init_continuous_batching()
    assert model.training


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": [[3], []]}, "prompt 1: a prompt needs at least one token"),
        ({"inputs": [[-3]]}, "only ids from 0"),
        ({"early_exit": "skip"}, "early_exit='skip'"),
        ({"generation_config": options(num_beams=2)}, "num_beams"),
        ({"num_beams": 2}, "num_beams=2"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"max_length": 2}, "max_length is 2"),
        ({"min_new_tokens": 2}, "min_new_tokens"),
        ({"generation_config": options(stop_strings=["4"])}, "stop_strings"),
        ({"generation_config": options(repetition_penalty=1.2)}, "repetition_penalty"),
        ({"output_logits": True}, "output_logits"),
        ({"halt_treshold": 0.5}, "halt_treshold"),
        ({"logits_processor": [print]}, "logits_processor"),
        ({"continuous_batching_config": engine(use_async_batching=True)}, "use_async_batching"),
    ],
)
def test_what_cannot_work_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        latent_model().generate_batch(**{"inputs": [[3, 4]], **arguments})


@pytest.mark.slow
def test_it_works_where_the_package_is_not_installed(tmp_path):
    model = with_random_halting(halt_threshold=0.5)
    model.save_pretrained(tmp_path / "model")
    script = (
        "from transformers import AutoModel, GenerationConfig\n"
        "model = AutoModel.from_pretrained('model', trust_remote_code=True)\n"
        "options = GenerationConfig(max_new_tokens=4, eos_token_id=-1)\n"
        "outputs = model.generate_batch(json.loads(sys.argv[1]), options)\n"
        "print(json.dumps([one.generated_tokens for one in outputs.values()]))"
    )
    assert run_outside(script, PROMPTS, cwd=tmp_path) == [alone(model, prompt, {})["tokens"] for prompt in PROMPTS]
