import copy

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    StaticCache,
    T5Config,
    T5ForConditionalGeneration,
    TextIteratorStreamer,
    pipeline,
)

from hf_latent import LatentConfig, LatentForCausalLM

from ..helpers import (
    QUESTIONS,
    RECURRENT,
    UNUSUAL,
    assert_close,
    backbone,
    encode,
    generate,
    latent_model,
    logits_of,
    scramble,
    tokenizer,
    uncached_logits,
    uncached_thought,
)


@pytest.fixture(scope="module")
def model():
    return latent_model()


def test_the_output_is_the_prompt_and_the_answer_alone(model):
    prompt = encode(model, QUESTIONS[0])
    expected = prompt.input_ids[0].tolist() + uncached_logits(model, QUESTIONS[0]).argmax(-1).tolist()
    assert model.generate(prompt.input_ids, max_new_tokens=6)[0].tolist() == expected
    assert model.generate(**prompt, generation_config=GenerationConfig(max_new_tokens=6))[0].tolist() == expected


def test_the_dict_output_has_the_latent_states(model):
    output = generate(model, QUESTIONS[1])
    assert_close(
        output.latent_states[0], torch.stack(uncached_thought(model, encode(model, QUESTIONS[1]).input_ids[0])[1])
    )
    assert output.latent_counts.tolist() == [3] and output.exit_depths.tolist() == [[4] * 6]


def test_explicit_reasoning_is_the_backbones_own_generation(model):
    expected = backbone().generate(**encode(model), max_new_tokens=6, eos_token_id=None)
    output = generate(model, reasoning="explicit")
    assert output.sequences.tolist() == expected.tolist() and output.latent_states.shape == (4, 0, 32)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_the_number_of_latents_can_be_chosen_per_call(model, steps):
    assert_close(
        logits_of(generate(model, QUESTIONS[0], num_latent_steps=steps))[0],
        uncached_logits(model, QUESTIONS[0], steps=steps),
    )


@pytest.mark.parametrize("family", [*UNUSUAL, "falcon_h1"])
def test_unusual_families_match_the_uncached_reference_in_a_padded_batch(family):
    model = latent_model(family, base=RECURRENT if family == "falcon_h1" else None)
    expected = torch.stack([uncached_logits(model, question, 3) for question in QUESTIONS])
    for iterations in (None, 3):
        assert_close(logits_of(generate(model, tokens=3, latent_iterations=iterations)), expected, 2e-3)


def test_exits_on_a_hybrid_model_are_refused():
    with pytest.raises(ValueError, match="early_exit needs attention in every layer"):
        generate(latent_model("lfm2"), early_exit="skip")


def test_a_config_without_latents_is_a_plain_lm():
    plain = latent_model(num_latent_steps=0)
    assert plain.thinker is None and plain.pmps is None and plain.config.cue is None
    assert (
        generate(plain).sequences.tolist()
        == backbone().generate(**encode(plain), max_new_tokens=6, eos_token_id=None).tolist()
    )
    with pytest.raises(ValueError, match="num_latent_steps must be 0"):
        generate(plain, num_latent_steps=2)


@pytest.mark.parametrize("options", [{"num_beams": 3, "length_penalty": 0.0}, {"do_sample": True}])
def test_beams_and_samples_are_scored_by_the_latent_model(model, options):
    output = generate(model, tokens=4, num_return_sequences=2, output_scores=True, **options)
    scores = model.compute_transition_scores(
        output.sequences, output.logits, output.get("beam_indices"), normalize_logits=True
    )
    assert output.latent_states.shape == (8, 3, 32) and output.exit_depths.shape == (8, 4)
    for row, tokens in enumerate(output.sequences[:, -4:]):
        embeds, states = uncached_thought(model, encode(model, QUESTIONS[row // 2]).input_ids[0])
        logits = model.backbone(inputs_embeds=torch.cat([embeds, model.embed(tokens[:-1])])[None]).logits[0, -4:]
        assert_close(scores[row], logits.log_softmax(-1)[range(4), tokens].detach())
        assert_close(output.latent_states[row], torch.stack(states))


def test_a_streamer_and_a_pipeline_give_the_answer(model):
    expected = model.tokenizer.decode(uncached_logits(model, QUESTIONS[0]).argmax(-1))
    streamer = TextIteratorStreamer(model.tokenizer, skip_prompt=True)
    generate(model, QUESTIONS[0], streamer=streamer)
    assert "".join(streamer) == expected
    answers = pipeline("text-generation", model, tokenizer=model.tokenizer)(
        QUESTIONS, max_new_tokens=6, do_sample=False, batch_size=4, return_tensors=True
    )
    assert model.tokenizer.decode(answers[0][0]["generated_token_ids"][-6:]) == expected


def test_a_hook_may_replace_each_latent(model):
    pair, seen = [QUESTIONS[0], "3 + 6 ?"], []
    expected = logits_of(generate(model, pair, latent_hook=lambda step, z: seen.append((step, z))))
    assert [step for step, _ in seen] == [0, 1, 2]
    assert_close(logits_of(generate(model, pair, latent_hook=lambda step, z: seen[step][1])), expected)
    assert not torch.allclose(
        logits_of(generate(model, pair, latent_hook=lambda step, z: z.flip(0))), expected, atol=1e-2
    )


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_as_many_parallel_iterations_as_latents_equal_sequential_latents(family):
    model = latent_model(family, num_latent_steps=5)
    sequential, exact, rough = (generate(model, latent_iterations=count) for count in (None, 5, 2))
    assert_close((logits_of(exact), exact.latent_states), (logits_of(sequential), sequential.latent_states))
    assert_close(rough.latent_states[:, :2], sequential.latent_states[:, :2])
    assert not torch.allclose(rough.latent_states[:, 2:], sequential.latent_states[:, 2:], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 2},
        {"assistant_model": "a model"},
        {"assistant_early_exit": 1},
        {"cache_implementation": "static", "num_beams": 2},
        {"cache_implementation": "paged"},
        {"cache": StaticCache(backbone().config, 8)},
        {"min_confidence": 2},
        {"past_key_values": DynamicCache()},
        {"guidance_scale": 2.0},
        {"output_hidden_states": True},
        {"token_healing": True},
        {"reasoning": "silent"},
        {"early_exit": "on"},
        {"exit_threshold": 85},
        {"num_latent_steps": -1},
        {"latent_iterations": 2, "halt_threshold": 0.5},
        {"latent_hook": lambda step, z: z[0]},
        {"num_latent_step": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_cannot_work_is_refused_by_name(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        generate(model, **options)


def test_an_option_in_a_generation_config_is_refused_too(model):
    with pytest.raises(ValueError, match="use_cache=False"):
        model.generate(**encode(model), generation_config=GenerationConfig(use_cache=False))


def test_right_padding_is_refused(model):
    right = model.tokenizer(QUESTIONS, return_tensors="pt", padding=True, padding_side="right")
    with pytest.raises(ValueError, match="padded on the right"):
        model.generate(**right)
    with pytest.raises(ValueError, match="padded on the right"):
        model.generate(right.input_ids)


def test_latents_and_the_cue_count_against_the_position_limit():
    model = latent_model("gpt2", base={"max_position_embeddings": 20})
    room = 20 - 2 - 5 - len(model.config.cue_ids) + 1
    assert generate(model, "4", room).sequences.shape[1] == 2 + room
    with pytest.raises(ValueError, match="need 21 positions.*limit is 20"):
        generate(model, " ".join("4" * (room + 1)), 1)


@pytest.mark.parametrize(
    "options", [{}, {"early_exit": "skip"}, {"early_exit": "verified"}, {"reasoning": "explicit"}, {"num_beams": 2}]
)
def test_each_answer_is_cut_where_its_own_row_reaches_the_position_limit(options):
    model, questions = latent_model("gpt2", base={"max_position_embeddings": 20}), ["4", "3 + 5 * 2 ?"]
    hidden = 0 if "reasoning" in options else 5 + len(model.config.cue_ids)
    alone = [generate(model, question, 30, **options).sequences[0].tolist() for question in questions]
    assert [len(row) for row in alone] == [21 - hidden] * 2
    short, long = generate(model, questions, 30, **options).sequences.tolist()
    assert short == [1] * 5 + alone[0] and long[: len(alone[1])] == alone[1]
    assert "num_beams" in options or long[len(alone[1]) :] == [1] * 5


@pytest.mark.parametrize("reasoning", ["latent", "explicit"])
def test_an_empty_prompt_is_refused(model, reasoning):
    with pytest.raises(ValueError, match="needs a prompt"):
        model.generate(**model.tokenizer("", add_special_tokens=False, return_tensors="pt"), reasoning=reasoning)


def test_the_old_name_of_the_cache_is_not_swallowed(model):
    ids = encode(model, QUESTIONS[1]).input_ids
    continued = model(ids[:, -1:], past_key_values=model(ids[:, :-1], use_cache=True).cache)
    assert_close(continued.logits[:, -1], model(ids).logits[:, -1])


def test_a_deep_copy_uses_its_own_layers(model):
    expected, twin = logits_of(generate(model)), copy.deepcopy(model)
    assert_close(logits_of(generate(twin)), expected, 0)
    scramble(twin.backbone.model.layers)
    assert not torch.allclose(logits_of(generate(twin)), expected)
    assert_close(logits_of(generate(model)), expected, 0)


def test_wrapping_keeps_the_attention_implementation():
    bare = AutoModelForCausalLM.from_config(backbone().config, attn_implementation="eager")
    assert LatentForCausalLM.from_backbone(bare).backbone.config._attn_implementation == "eager"


def test_architectures_that_cannot_work_are_refused_by_name():
    mamba = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("mamba", hidden_size=8, num_hidden_layers=2, vocab_size=16)
    )
    with pytest.raises(ValueError, match="mamba.*no attention layers"):
        LatentForCausalLM.from_backbone(mamba)
    with pytest.raises(ValueError, match="t5.*encoder-decoder"):
        LatentForCausalLM.from_backbone(
            T5ForConditionalGeneration(T5Config(vocab_size=16, d_model=8, d_ff=8, num_layers=1))
        )
    with pytest.raises(ValueError, match="no language-model head"):
        LatentForCausalLM.from_backbone(backbone().model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exit_layers": [30]}, "exit_layers has 30.*0–3"),
        ({"exit_layers": [3]}, "last"),
        ({"num_latents": 2}, "num_latents"),
        ({"pmps_options": {"eps": 1}}, "eps"),
    ],
)
def test_a_bad_config_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        latent_model(**options)


def test_default_exits_are_evenly_spaced_and_never_last():
    layers = {
        depth: LatentConfig(text_config={"model_type": "gpt2", "n_layer": depth}).exit_layers for depth in (1, 2, 12)
    }
    assert layers == {1: [], 2: [0], 12: [2, 5, 8]}


def test_generating_without_cue_ids_is_refused():
    with pytest.raises(ValueError, match="cue_ids"):
        LatentForCausalLM.from_backbone(backbone()).generate(**tokenizer()("4", return_tensors="pt"))


def test_settings_in_a_generation_config_and_positional_arguments_count(model):
    config = GenerationConfig(num_latent_steps=1, max_new_tokens=2, return_dict_in_generate=True)
    only_five = LogitsProcessorList([lambda ids, scores: scores.index_fill(1, torch.tensor([5]), 1e4)])
    output = model.generate(encode(model, "4").input_ids, config, only_five)
    assert output.latent_counts.tolist() == [1] and output.sequences[0, -2:].tolist() == [5, 5]


def test_calibrated_skipping_does_not_spread_to_the_other_way_of_reasoning():
    model = latent_model(early_exit="skip", exit_threshold=0.0, calibration={"tolerance": 0.05})
    depths = [
        generate(model, **options).exit_depths.min()
        for options in ({}, {"reasoning": "explicit"}, {"reasoning": "explicit", "early_exit": "skip"})
    ]
    assert depths == [1, 4, 1]


@pytest.mark.parametrize("name", ["num_latent_steps", "latent_iterations"])
def test_an_absurd_number_of_latents_is_refused_at_once(name):
    with pytest.raises(ValueError, match=f"{name} is 100000000, but must be at most"):
        generate(latent_model(), **{name: 10**8})
    with pytest.raises(ValueError, match="at most"):
        latent_model(**{name: 10**8})
