"""Drafts from exits and from prompt lookup change no token, alone or in a batch."""

import math

import pytest
import torch
from transformers import DynamicCache, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from hf_latent.model.exits import verify as exit_verify
from hf_latent.model.exits.attention import AttentionMap, MapMemory, exit_states
from hf_latent.model.exits.drafts import Draft, PromptLookup, likelier
from hf_latent.model.exits.verify import Verifier
from hf_latent.model.generation.mixin import logger

from ...helpers import (
    FAMILIES,
    QUESTIONS,
    assert_close,
    encode,
    generate,
    latent_model,
    logits_of,
    scramble,
    tokenizer,
    with_random_gates,
    with_random_halting,
)

SHORT = len(tokenizer()) * 3 // 4
SAMPLED = {"do_sample": True, "top_k": 2}
BOTH = {"early_exit": "verified", "exit_threshold": 0.3, "prompt_lookup_num_tokens": 4}


@pytest.fixture
def outcomes(monkeypatch):
    """Each source of a draft that was made, with whether the stock loop then chose it."""
    seen, step = set(), Verifier.step

    def watched(self, tokens):
        for token, draft in zip(tokens[:, 0].tolist(), getattr(self, "last", ()), strict=False):
            if draft is not None:
                seen.add(("exit" if draft.depth else "lookup", draft.token == token))
        logits, self.last = step(self, tokens)
        return logits, self.last

    monkeypatch.setattr(Verifier, "step", watched)
    return seen


@pytest.fixture
def cheap_drafts(monkeypatch):
    """A random model's drafts would seldom pay."""
    monkeypatch.setattr(exit_verify, "TOKEN_COST", 0.01)
    monkeypatch.setattr(exit_verify, "HEAD_COST", -0.2)


def repetitive(model):
    """Its head reads two numbers, so it writes few kinds of token, and a lookup is often right."""
    model.get_output_embeddings().register_forward_pre_hook(lambda _, args: 9 * args[0] * (torch.arange(32) < 2))
    return model


def with_and_without(model, questions, drafting, tokens=24, **options):
    outputs = []
    for extra in (drafting, {}):
        torch.manual_seed(1)
        outputs.append(generate(model, questions, tokens, **options, **extra))
    assert outputs[0].sequences.tolist() == outputs[1].sequences.tolist()
    return outputs


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("size", "options"), [(None, {}), (None, SAMPLED), (SHORT, {"reasoning": "explicit"})])
def test_verified_matches_off_token_for_token(family, size, options, outcomes):
    model = with_random_gates(family, map_std=0.01, exit_vocab_size=size)
    for question in QUESTIONS[:2]:
        verified, off = with_and_without(model, question, {"early_exit": "verified", "exit_threshold": 0.6}, **options)
        assert_close(logits_of(verified), logits_of(off), 1e-3)
        assert {layer.get_seq_length() for layer in verified.cache.layers} == {off.cache.get_seq_length()}
    assert outcomes == {("exit", True), ("exit", False)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_exits_and_lookup_together_match_off_alone_and_in_a_batch(family, options, outcomes, cheap_drafts):
    model = repetitive(with_random_gates(family, map_std=0.01))
    for questions in (QUESTIONS[1], QUESTIONS):
        assert_close(*map(logits_of, with_and_without(model, questions, BOTH, 30, **options)), 2e-3)
    assert outcomes == {(source, kept) for source in ("exit", "lookup") for kept in (True, False)}


@pytest.mark.parametrize(
    ("family", "reasoning"), [("llama", "explicit"), ("mistral", "auto"), ("bloom", "auto"), ("llama4_text", "latent")]
)
def test_lookup_needs_no_exits_and_rows_may_halt_and_end_apart(family, reasoning, outcomes, cheap_drafts):
    model = repetitive(with_random_halting(family))
    options = {"reasoning": reasoning, "halt_threshold": 0.5, "min_confidence": 0.5, "repetition_penalty": 1.05}
    free = generate(model, tokens=40, **options).sequences[:, -40:]
    ends = [((free == token).cumsum(1) == 0).sum(1) for token in range(len(tokenizer()))]
    eos = max(range(len(ends)), key=lambda token: (len(ends[token].unique()), int(ends[token].sum())))
    output, _ = with_and_without(model, QUESTIONS, {"prompt_lookup_num_tokens": 3}, 40, eos_token_id=eos, **options)
    assert len(ends[eos].unique()) > 2 and outcomes == {("lookup", True), ("lookup", False)}
    assert output.exit_depths.unique().tolist() == [0, 4]


def test_a_batch_of_right_drafts_takes_fewer_passes_than_tokens():
    model, passes = latent_model(exit_layers=[0]), []
    model.exit_gates[0].gate_proj.bias.data.fill_(9.0)
    for layer in model.backbone.model.layers[1:]:
        scramble(layer.mlp.down_proj, layer.self_attn.o_proj, std=0.0)
    model.backbone.model.layers[3].mlp.register_forward_hook(lambda *_: passes.append(1))
    output = generate(model, tokens=15, reasoning="explicit", early_exit="verified")
    assert len(passes) == 1 + 2
    assert output.sequences.tolist() == generate(model, tokens=15, reasoning="explicit").sequences.tolist()
    assert output.exit_depths[0].tolist() == [4, *([1] * 6 + [4]) * 2]


@pytest.mark.parametrize(("layer", "confidence", "drafts"), [(0, 0.3, 0), (0, 0.7, 2), (2, 0.7, 0), (2, 0.999, 6)])
def test_a_draft_is_made_only_while_it_is_likely_to_pay_for_its_layers(layer, confidence, drafts, monkeypatch):
    model, made, run_round = latent_model(), [], Verifier._run_round
    torch.nn.init.constant_(model.exit_gates[layer].gate_proj.bias, math.log(confidence / (1 - confidence)))

    def watched(self, corrections):
        run_round(self, corrections)
        made.append(len(self.rows[0].ready) - 1)

    monkeypatch.setattr(Verifier, "_run_round", watched)
    generate(model, QUESTIONS[0], 12, early_exit="verified", exit_threshold=0.2)
    assert made[0] == drafts


def test_processors_criteria_and_streamers_see_only_verified_tokens():
    model = with_random_gates("llama", map_std=0.01)

    def seen_with(**options):
        seen = []

        class Processor(LogitsProcessor):
            def __call__(self, ids, scores):
                seen.append(ids.tolist())
                return scores

        class Criterion(StoppingCriteria):
            def __call__(self, ids, scores):
                seen.append(ids.tolist())
                return torch.tensor([ids.shape[1] > 25])

        class Streamer:
            def put(self, value):
                seen.append(value.tolist())

            def end(self):
                seen.append("end")

        watchers = {
            "logits_processor": LogitsProcessorList([Processor()]),
            "stopping_criteria": StoppingCriteriaList([Criterion()]),
        }
        generate(model, QUESTIONS[1], 30, streamer=Streamer(), repetition_penalty=1.3, **watchers, **options)
        return seen

    assert seen_with(early_exit="verified", exit_threshold=0.3) == seen_with()


def test_verified_drafts_never_pass_the_position_limit():
    model = with_random_gates("gpt2", base={"max_position_embeddings": 24})
    room = 24 - encode(model, "4").input_ids.shape[1] - 5 - len(model.config.cue_ids) + 1
    verified = generate(model, "4", room, early_exit="verified", exit_threshold=0.0)
    assert verified.sequences.tolist() == generate(model, "4", room).sequences.tolist()


def test_a_batchs_drafts_stop_at_each_rows_position_limit(cheap_drafts):
    model = with_random_gates("gpt2", base={"max_position_embeddings": 36}, map_std=0.01)
    output, _ = with_and_without(model, QUESTIONS, BOTH, 40)
    assert (output.exit_depths < 4).any() and output.exit_depths.shape[1] < 40


@pytest.mark.parametrize(("questions", "options"), [(QUESTIONS * 4, {}), (QUESTIONS[0], {"num_beams": 2})])
def test_a_large_batch_or_a_beam_search_decodes_at_full_depth_and_says_so(questions, options, monkeypatch):
    said = []
    monkeypatch.setattr(logger, "warning_once", said.append)
    output, _ = with_and_without(with_random_gates("llama"), questions, BOTH, 6, **options)
    assert (output.exit_depths == 4).all()
    assert len(said) == 1 and "full depth" in said[0]


def test_lookup_is_also_read_from_the_generation_config_and_goes_with_a_given_cache(outcomes, cheap_drafts):
    model = latent_model()
    off = generate(model, tokens=30)
    model.generation_config.prompt_lookup_num_tokens = 3
    assert generate(model, tokens=30, cache=DynamicCache()).sequences.tolist() == off.sequences.tolist()
    assert ("lookup", True) in outcomes


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"early_exit": "skip"}, "cannot be used with early_exit='skip'"),
        ("llama", {"cache_implementation": "static"}, "or a static cache"),
        ("llama", {"prompt_lookup_num_tokens": -1}, "is -1, but must be"),
        ("lfm2", {}, "plain attention.*lfm2"),
    ],
)
def test_lookup_is_refused_where_it_cannot_take_a_draft_back(family, options, message):
    with pytest.raises(ValueError, match=message):
        generate(latent_model(family), **{"prompt_lookup_num_tokens": 2} | options)


def test_lookup_drafts_what_followed_the_latest_longest_match_and_learns_how_often_that_is_right():
    text = [1, 2, 3, 9, 2, 4, 8, 2, 5, 1, 2]
    assert [PromptLookup(longest).draft(text).token for longest in (None, 1)] == [3, 5]
    lookup = PromptLookup(None)
    assert lookup.draft([1, 2, 3]).chance == 0
    before = lookup.draft(text).chance
    lookup.observe([*text, 7], len(text) + 1)
    after_a_miss = lookup.draft(text).chance
    lookup.observe([*text, 3], len(text) + 1)
    assert after_a_miss < before < lookup.draft(text).chance


def test_the_likelier_source_wins_and_two_that_agree_are_surer_than_either():
    assert likelier(Draft(1, 0.9, 2), Draft(2, 0.3, 0)).token == 1
    assert likelier(Draft(1, 0.4, 2), Draft(2, 0.6, 0)) == Draft(2, 0.6, 0)
    assert likelier(Draft(1, 0.5, 2), Draft(1, 0.5, 0)) == Draft(1, 0.75, 2)


def test_an_attention_map_gives_the_same_piece_by_piece_after_taking_uneven_drafts_back():
    torch.manual_seed(0)
    exit_map, states, memory = AttentionMap(32), torch.randn(2, 140, 32), MapMemory(2)
    scramble(exit_map, std=0.1)
    whole = exit_map(states)
    exit_map(torch.stack([states[0, :5], torch.cat([states[1, :2], torch.randn(3, 32)])]), memory)
    memory.drop_last([0, 3])
    assert_close(
        exit_map(torch.stack([states[0, 5:], states[1, 2:-3]]), memory), torch.stack([whole[0, 5:], whole[1, 2:-3]])
    )
    assert_close(exit_map(states[:, :7]), whole[:, :7])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_an_attention_map_drafts_in_a_batch_what_it_would_from_the_whole_text(family, cheap_drafts):
    model = latent_model(family, exit_map="attention", exit_layers=[0, 2], num_latent_steps=0)
    scramble(model.exit_maps, std=0.03)
    drafts, step = [], Verifier.step
    model.exit_gates[0].gate_proj.bias.data.fill_(4.0)
    model.exit_gates[2].gate_proj.bias.data.fill_(4.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Verifier, "step", lambda self, tokens: drafts.append(step(self, tokens)) or drafts[-1])
        output, _ = with_and_without(model, QUESTIONS, {"early_exit": "verified", "exit_threshold": 0.0}, 20)
    compared = 0
    for row, question in enumerate(QUESTIONS):
        ids = torch.cat([encode(model, question).input_ids[0], output.sequences[row, -20:-1]])[None]
        tops = {
            layer + 1: model.readout(model.exit_maps[str(layer)](states))[0, -19:].argmax(-1)
            for layer, states in exit_states(model.runner, model.config.exit_layers, ids).items()
        }
        made = [(place, one[1][row]) for place, one in enumerate(drafts) if one[1][row] is not None]
        assert [draft.token for _, draft in made] == [tops[draft.depth][place] for place, draft in made]
        compared += len(made)
    assert compared > 20


def test_an_attention_map_whose_drafts_keep_failing_makes_fewer(monkeypatch):
    model, made, run_round = latent_model(exit_map="attention", exit_layers=[0]), [], Verifier._run_round
    scramble(model.exit_maps, std=1.0)
    model.exit_gates[0].gate_proj.bias.data.fill_(9.0)
    monkeypatch.setattr(
        Verifier, "_run_round", lambda self, new: (run_round(self, new), made.append(len(self.rows[0].ready)))
    )
    generate(model, QUESTIONS[0], 60, early_exit="verified", exit_threshold=0.1)
    assert made[0] == 7 and set(made[-20:]) == {1}


def test_an_attention_map_refuses_to_skip():
    with pytest.raises(ValueError, match="attention maps only draft"):
        generate(latent_model(exit_map="attention"), early_exit="skip")
