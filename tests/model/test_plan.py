"""The plan of a call, and the layout and the runner that carry it out."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_latent.model.generation.mixin import merged_generation_config
from hf_latent.model.generation.plan import plan_generation
from hf_latent.model.latents.layout import END, LATENT, START

from ..helpers import QUESTIONS, encode, generate, latent_model, with_random_gates


@pytest.mark.parametrize(
    ("reasoning", "slots"),
    [
        ("latent", [19, START, LATENT, LATENT, END, 20, 21]),
        ("auto", [19, START, LATENT, LATENT, END, 20, 21]),
        ("mixed", [19, START, LATENT, LATENT, END]),
        ("explicit", []),
    ],
)
def test_each_way_of_reasoning_has_its_slots(reasoning, slots):
    config = latent_model(num_latent_steps=2, cue_ids=[20, 21], think_open_ids=[19], think_close_ids=[20]).config
    assert config.reply_layout(reasoning).slots() == slots


def test_planning_changes_nothing_that_it_is_given_and_says_what_it_turns_off():
    model, ids = latent_model(), torch.tensor([[3, 4]])
    arguments = {"early_exit": "verified", "prompt_lookup_num_tokens": 3, "num_beams": 2, "max_length": 9}
    generation = merged_generation_config(model, None, arguments)
    before = copy.deepcopy([model.config.to_dict(), generation.to_dict(), arguments])
    plan = plan_generation(model.config, generation, arguments, ids)
    assert [model.config.to_dict(), generation.to_dict(), arguments] == before
    assert (plan.options.early_exit, plan.lookup_tokens, plan.max_new_tokens) == ("off", 0, 7)
    assert plan.prompt_positions == (2 + 5 + len(model.config.cue_ids),) and "beam search" in plan.notices[0]
    for frozen, name in ((plan, "lookup_tokens"), (plan.options, "early_exit"), (plan.layout, "cue")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, name, None)


def test_generate_takes_reasoning_options_from_a_given_generation_config_and_not_from_the_models():
    model = latent_model()
    model.generation_config.num_latent_steps = 1
    assert generate(model).latent_counts.tolist() == [3] * 4
    assert generate(model, generation_config=model.generation_config).latent_counts.tolist() == [1] * 4


@pytest.mark.slow
def test_threads_that_exit_in_different_ways_do_not_disturb_one_another():
    model = with_random_gates("llama", exit_threshold=0.5, exit_vocab_size=20)
    ways = [{}, {"early_exit": "skip"}, {"early_exit": "verified"}, {"reasoning": "explicit"}] * 3
    inputs = encode(model, QUESTIONS[:2])

    def answer(way):
        output = model.generate(**inputs, max_new_tokens=12, eos_token_id=None, return_dict_in_generate=True, **way)
        return output.sequences.tolist(), output.exit_depths.tolist()

    expected = list(map(answer, ways))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, ways)) == expected and expected[0] != expected[1]


def test_a_model_whose_backbone_is_replaced_runs_the_new_one():
    model, other = latent_model(), latent_model(seed=1)
    model.backbone, model.thinker = other.backbone, other.thinker
    assert generate(model).sequences.equal(generate(other).sequences)
