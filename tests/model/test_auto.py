"""`reasoning="auto"`, and halting without reading a batch again."""

import json

import pytest
import torch
from transformers import TextIteratorStreamer, pipeline

from hf_latent import LatentForCausalLM

from ..helpers import (
    FAMILIES,
    QUESTIONS,
    RECURRENT,
    UNUSUAL,
    assert_close,
    encode,
    generate,
    latent_model,
    logits_of,
    uncached_logits,
    uncached_thought,
    with_random_halting,
)

EVERY_FAMILY = [*FAMILIES, *UNUSUAL, "falcon_h1"]


def halting_model(family):
    return with_random_halting(family, base=RECURRENT if family == "falcon_h1" else None)


def splitting_confidence(model, **options):
    return float(generate(model, **options).confidence.sort().values[1:3].mean())


def fed_shapes(model):
    shapes = []
    model.backbone.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape[:2])))
    return shapes


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_row_gets_the_latent_answer_or_the_chain_by_its_own_confidence(family):
    model = halting_model(family)
    least = splitting_confidence(model)
    output, chains = generate(model, reasoning="auto", min_confidence=least), generate(model, reasoning="explicit")
    assert output.used_chain.sum() == 2
    for row, question in enumerate(QUESTIONS):
        confidence = (logits := uncached_logits(model, question)).softmax(-1).amax(-1).prod()
        assert_close(output.confidence[row].log(), confidence.log(), 5e-3)
        expected = logits_of(chains)[row] if confidence < least else logits
        assert output.used_chain[row] == (confidence < least)
        assert_close(logits_of(output)[row], expected, 3e-3)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_rows_that_halt_apart_equal_an_uncached_pass_over_their_own_latents(family):
    model = halting_model(family)
    output = generate(model, halt_threshold=0.5)
    assert len(set(output.latent_counts.tolist())) > 1
    for question, logits, count in zip(QUESTIONS, logits_of(output), output.latent_counts, strict=True):
        assert_close(logits, uncached_logits(model, question, steps=count), 3e-3)


@pytest.mark.parametrize("reasoning", ["latent", "auto"])
def test_the_prompt_is_read_once_wherever_its_rows_halt(reasoning):
    model = with_random_halting()
    shapes, width = fed_shapes(model), encode(model).input_ids.shape[1]
    generate(model, tokens=1, reasoning=reasoning, halt_threshold=0.5, min_confidence=0)
    readout = 1
    assert sum(length for _, length in shapes) == width + 5 + 2 + len(model.config.cue_ids) + readout


def test_0_never_writes_a_chain_and_1_always_does_also_when_the_model_is_certain():
    model = latent_model()
    model.get_output_embeddings().weight.data *= 1e4
    assert generate(model).confidence.tolist() == [1] * 4
    for least, reasoning in ((0, "latent"), (1, "explicit")):
        output = generate(model, reasoning="auto", min_confidence=least)
        assert output.sequences.tolist() == generate(model, reasoning=reasoning).sequences.tolist()
        assert output.used_chain.tolist() == [bool(least)] * 4


def test_an_answer_whose_latents_ran_out_gives_way_to_the_chain():
    model = with_random_halting(num_latent_steps=2)
    model.config.halt_threshold = model.config.trained_halt_threshold = 0.5
    ran_out, output = generate(model).ran_out, generate(model, reasoning="auto", min_confidence=1e-30)
    assert 0 < ran_out.sum() < 4 and output.used_chain.equal(ran_out) and not output.ran_out.any()


def test_a_checkpoint_that_was_saved_with_the_halting_heads_auto_keeps_it(tmp_path):
    model = with_random_halting(reasoning="auto", min_confidence=0.5, halt_threshold=0.0)
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text()) | {"format_version": 3}
    assert stored.pop("auto_by_halting") is False
    (tmp_path / "config.json").write_text(json.dumps(stored))
    LatentForCausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    output = generate(LatentForCausalLM.from_pretrained(tmp_path / "again"))
    # It does not halt before it is sure enough.
    latent, chain = generate(model, reasoning="latent", halt_threshold=0.5), generate(model, reasoning="explicit")
    for row, count in enumerate(latent.latent_counts):
        highest = model.halt_head(latent.latent_states[row, :count]).sigmoid().max()
        assert_close(output.confidence[row], highest.detach())
        assert output.sequences[row].equal((chain if highest < 0.5 else latent).sequences[row])
    assert 0 < output.used_chain.sum() < 4


def test_only_the_rows_that_fall_back_write_unless_an_option_goes_by_a_rows_place():
    model = with_random_halting()
    options, shapes = {"reasoning": "auto", "min_confidence": splitting_confidence(model)}, fed_shapes(model)
    assert generate(model, **options).used_chain.sum() == shapes[-1][0] == 2
    options |= {"prefix_allowed_tokens_fn": lambda row, _: [10 + row]}
    options["min_confidence"] = splitting_confidence(model, **options)
    output = generate(model, **options)
    assert output.used_chain.sum() == 2 and output.sequences[:, -1].tolist() == [10, 11, 12, 13]


def test_beams_fall_back_with_their_row():
    model = with_random_halting()
    options = {"num_beams": 3, "num_return_sequences": 2, "tokens": 4}
    least = float(generate(model, **options).confidence.quantile(0.5))
    output = generate(model, reasoning="auto", min_confidence=least, **options)
    latent, chain = (generate(model, reasoning=way, **options).sequences for way in ("latent", "explicit"))
    assert output.used_chain.sum() == 4
    assert output.sequences.tolist() == torch.where(output.used_chain[:, None], chain, latent).tolist()


def test_a_pipeline_follows_the_configs_auto():
    model = with_random_halting()
    model.config.update({"reasoning": "auto", "min_confidence": splitting_confidence(model)})
    answers = pipeline("text-generation", model, tokenizer=model.tokenizer)(
        QUESTIONS, max_new_tokens=6, do_sample=False, batch_size=4, return_tensors=True, eos_token_id=None
    )
    expected = generate(model)
    assert expected.used_chain.sum() == 2
    assert [one[0]["generated_token_ids"][-6:] for one in answers] == expected.sequences[:, -6:].tolist()


def test_a_thinking_model_closes_its_block_only_in_the_rows_that_answer_from_latents():
    model = with_random_halting(cue_ids=[20, 21], think_open_ids=[19], think_close_ids=[20])
    options, width = (
        {"reasoning": "auto", "min_confidence": splitting_confidence(model)},
        encode(model).input_ids.shape[1],
    )
    output = generate(model, **options)
    assert output.exit_depths.shape == (4, 9) and output.used_chain.sum() == 2
    for question, row, used_chain in zip(
        QUESTIONS, output.sequences[:, width:].tolist(), output.used_chain, strict=True
    ):
        opened = torch.nn.functional.pad(encode(model, question).input_ids, (0, 1), value=19)
        chain = model.backbone.generate(opened, max_new_tokens=6, eos_token_id=None)[0, -7:].tolist()
        expected = chain if used_chain else [19, 20, 21, *uncached_tokens(model, opened[0])]
        assert row[: len(expected)] == expected
        streamer = TextIteratorStreamer(model.tokenizer, skip_prompt=True)
        generate(model, question, streamer=streamer, **options)
        assert "".join(streamer) == model.tokenizer.decode(expected)


def uncached_tokens(model, ids):
    embeds, tokens = uncached_thought(model, ids)[0], []
    for _ in range(6):
        tokens.append(int(model.backbone(inputs_embeds=embeds[None]).logits[0, -1].argmax()))
        embeds = torch.cat([embeds, model.embed(torch.tensor(tokens[-1:]))])
    return tokens


def test_auto_needs_latents_and_score_needs_one_way():
    with pytest.raises(ValueError, match="has no latents"):
        generate(latent_model(num_latent_steps=0), reasoning="auto")
    model, ids = latent_model(reasoning="auto"), torch.tensor([[3, 4]])
    with pytest.raises(ValueError, match="choose 'latent' or 'explicit'"):
        model.score(ids, ids, reasoning="auto")
    assert_close(model.score(ids, ids).logprobs, model.score(ids, ids, reasoning="latent").logprobs)
