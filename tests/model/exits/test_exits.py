import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hf_latent import ExitGate
from hf_latent.model.backbone.structure import decoder_layers

from ...helpers import (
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
    assert len(queries) == 3 and layers[1].forward.query_linears == queries
    assert layers[2].forward.query_linears == set()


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
