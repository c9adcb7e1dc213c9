import copy
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from hf_latent import ExitGate
from hf_latent.model.backbone import decoder_layers
from hf_latent.model.exit_verify import Verifier

from ..helpers import (
    FAMILIES,
    QUESTIONS,
    assert_close,
    encode,
    exit_tokens,
    generate,
    latent_model,
    logits_of,
    scramble,
    tokenizer,
    uncached_logits,
    uncached_thought,
    with_random_gates,
    with_random_lora,
)

each_family = pytest.mark.parametrize("family", FAMILIES)
SHORT = len(tokenizer()) * 3 // 4


@torch.no_grad()
def masked_reference(model, question, tokens, threshold):
    """Compute every layer on the whole text, and put each exited token's frozen state back after each."""
    embeds, _ = uncached_thought(model, encode(model, question).input_ids[0])
    layers, prefill, logits = decoder_layers(model.backbone), len(embeds), []
    depths, unhooked = None, copy.deepcopy(model)

    def mask(index):
        def hook(module, args, output):
            states = torch.where((depths <= index)[:, None], args[0], output)
            if index in model.config.exit_layers:
                normed = states[0] / (states[0].square().mean(-1, keepdim=True) + 1e-6).sqrt()
                fires = model.exit_gates[index](normed)[2] > threshold
                guess = unhooked.readout(states[0] + states[0] @ model.exit_maps[str(index)].weight.T)
                fires &= guess[:, exit_tokens(model)].softmax(-1).amax(-1) >= model.config.skip_min_probability
                depths[fires & (depths == len(layers)) & (torch.arange(len(depths)) >= prefill)] = index + 1
            if index == len(layers) - 1:
                for layer, exit_map in model.exit_maps.items():
                    states = states + (depths == int(layer) + 1)[:, None] * (states @ exit_map.weight.T)
            return states

        return hook

    handles = [layer.register_forward_hook(mask(index)) for index, layer in enumerate(layers)]
    for _ in range(tokens):
        depths = torch.full((len(embeds),), len(layers))
        logits.append(model.backbone(inputs_embeds=embeds[None], use_cache=False).logits[0, -1])
        if depths[-1] < len(layers):
            logits[-1][~torch.isin(torch.arange(len(logits[-1])), exit_tokens(model))] = -torch.inf
        embeds = torch.cat([embeds, model.embed(logits[-1].argmax()[None])])
    for handle in handles:
        handle.remove()
    return torch.stack(logits), depths[prefill - 1 :]


@each_family
@pytest.mark.parametrize(("size", "least"), [(None, 0.0), (SHORT, 0.0), (SHORT, 0.055)])
def test_skip_matches_a_reference_that_computes_everything_and_masks(family, size, least):
    model = with_random_gates(family, exit_vocab_size=size, skip_min_probability=least)
    batch = generate(model, tokens=10, early_exit="skip", exit_threshold=0.7)
    if least:
        unchecked = generate(model, tokens=10, early_exit="skip", exit_threshold=0.7, skip_min_probability=0)
        assert unchecked.exit_depths.tolist() != batch.exit_depths.tolist()
    assert len(batch.exit_depths[:, 1:].unique()) > 1
    for row, question in enumerate(QUESTIONS):
        logits, depths = masked_reference(model, question, 10, 0.7)
        alone = generate(model, question, 10, early_exit="skip", exit_threshold=0.7)
        assert batch.exit_depths[row].tolist() == alone.exit_depths[0].tolist() == depths.tolist()
        assert_close(logits_of(batch)[row], logits, 1e-3)
        assert_close(logits_of(alone)[0], logits, 1e-3)


@each_family
def test_a_skipped_layer_computes_only_its_keys_and_values(family):
    model = with_random_gates(family)
    # A layer's first skip finds out which projections it needs.
    generate(model, tokens=2, early_exit="skip", exit_threshold=0.0)

    def count(**options):
        with FlopCounterMode(display=False) as counter:
            output = generate(model, QUESTIONS[1], **options)
        return counter.get_total_flops(), output

    (full, _), (skipped, output) = count(tokens=12), count(tokens=12, early_exit="skip", exit_threshold=0.5)
    depths = output.exit_depths[0, 1:]
    # At least the output projection and the feed-forward block's two matrices, less the exit's map and gates.
    # The query's projection too, where it is not fused with those of the keys and values.
    projections = 1 if family in ("gpt2", "gpt_neox", "phi3") else 2
    saved = (4 - depths).sum() * 2 * (projections * 32 * 32 + (0 if family == "mixtral" else 2 * 32 * 48))
    assert (depths < 4).any()
    assert full - skipped >= saved - (depths < 4).sum() * 2 * 32 * 32 - len(depths) * 3 * 2 * 32
    assert full > skipped


def test_skipping_leaves_out_the_query_with_its_adapter_and_nothing_that_keys_depend_on():
    model = with_random_lora(with_random_gates("llama"))
    layers = decoder_layers(model.backbone)
    mixed = layers[2].self_attn
    mixed.k_proj.register_forward_hook(lambda _, args, keys: keys + mixed.q_proj(args[0])[..., :16])
    output = generate(model, QUESTIONS[0], 5, early_exit="skip", exit_threshold=0.0)
    assert_close(logits_of(output)[0], masked_reference(model, QUESTIONS[0], 5, 0.0)[0], 1e-3)
    queries = {module for module in layers[1].self_attn.q_proj.modules() if type(module) is torch.nn.Linear}
    assert len(queries) == 3 and layers[1].forward.spare_linears == queries
    assert layers[2].forward.spare_linears == set()


@each_family
@pytest.mark.parametrize(
    ("size", "options"),
    [(None, {}), (None, {"do_sample": True, "top_k": 2}), (SHORT, {"reasoning": "explicit"})],
)
def test_verified_matches_off_token_for_token(family, size, options, monkeypatch):
    model, outcomes, step = with_random_gates(family, map_std=0.01, exit_vocab_size=size), set(), Verifier.step

    def watched(self, token):
        if self.expected is not None:
            outcomes.add("kept" if token.item() == self.expected else "rejected")
        return step(self, token)

    monkeypatch.setattr(Verifier, "step", watched)
    for question in QUESTIONS:
        torch.manual_seed(1)
        off = generate(model, question, 24, **options)
        torch.manual_seed(1)
        verified = generate(model, question, 24, early_exit="verified", exit_threshold=0.6, **options)
        assert verified.sequences.tolist() == off.sequences.tolist()
        assert_close(logits_of(verified), logits_of(off), 1e-3)
        assert {layer.get_seq_length() for layer in verified.cache.layers} == {off.cache.get_seq_length()}
    assert outcomes == {"kept", "rejected"}


@pytest.mark.parametrize(("layer", "confidence", "drafts"), [(0, 0.3, 0), (0, 0.7, 2), (2, 0.7, 0), (2, 0.999, 6)])
def test_a_draft_is_made_only_while_it_is_likely_to_pay_for_its_layers(layer, confidence, drafts, monkeypatch):
    model, made, run_ahead = latent_model(), [], Verifier._run_ahead
    torch.nn.init.constant_(model.exit_gates[layer].gate_proj.bias, math.log(confidence / (1 - confidence)))

    def watched(self, token):
        run_ahead(self, token)
        made.append(len(self.ready) - 1)

    monkeypatch.setattr(Verifier, "_run_ahead", watched)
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


def test_verified_says_so_when_a_batch_decodes_at_full_depth(monkeypatch):
    from hf_latent.model.generation_checks import logger

    said = []
    monkeypatch.setattr(logger, "warning_once", said.append)
    model = with_random_gates("llama")
    output = generate(model, early_exit="verified", exit_threshold=0.1)
    assert output.sequences.tolist() == generate(model).sequences.tolist()
    assert (output.exit_depths == 4).all()
    assert len(said) == 1 and "full depth" in said[0]


@each_family
def test_rows_that_halt_at_different_steps_equal_their_solo_runs(family):
    model = latent_model(family, num_latent_steps=5)
    scramble(model.halt_head, std=0.1)
    confidence = model.halt_head(generate(model).latent_states).sigmoid()[:, :-1]
    first = confidence[:, 0].sort().values
    threshold = float(first[1:3].mean().detach())
    batch = generate(model, halt_threshold=threshold)
    counts = [next((step + 1 for step, value in enumerate(row) if value > threshold), 5) for row in confidence]
    assert batch.latent_counts.tolist() == counts and len(set(counts)) > 1
    for row, question in enumerate(QUESTIONS):
        alone = generate(model, question, halt_threshold=threshold)
        assert_close(logits_of(batch)[row], uncached_logits(model, question, steps=counts[row]), 1e-3)
        assert_close(logits_of(batch)[row], logits_of(alone)[0], 1e-3)
        assert_close(batch.latent_states[row], alone.latent_states[0], 1e-3)
        assert not batch.latent_states[row, counts[row] :].any()


def test_an_uncalibrated_model_neither_exits_nor_halts():
    model = with_random_gates("llama")
    scramble(model.halt_head, std=3.0)
    output = generate(model)
    assert (output.exit_depths == 4).all() and (output.latent_counts == 3).all()


def test_a_new_gate_never_fires_and_its_mask_only_grows():
    x, before = torch.randn(2, 3, 8) * 100, torch.tensor([[True, False, False]] * 2)
    gate = ExitGate(8)
    same, mask, confidence = gate(x, before)
    assert same is x and torch.equal(mask, before)
    assert_close(confidence, torch.full((2, 3), 0.1192))
    assert_close(gate.auxiliary_loss(torch.tensor([0.0, 0.75])), torch.tensor(-0.375))
    gate.threshold = 0.1
    assert gate(x, before)[1].all()
