"""`score` against `generate` and against uncached passes; `disable_adapter`; and the plain `forward`."""

import pytest
import torch

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import predict_choices
from hf_latent.model import score as latent_score

from ..data.test_encoding import CHAT, QUESTION, THINKING, chat_model
from ..helpers import (
    FAMILIES,
    QUESTIONS,
    RECURRENT,
    assert_close,
    backbone,
    encode,
    generate,
    latent_model,
    logits_of,
    run_outside,
    scramble,
    tokenizer,
    trainer_for,
    uncached_thought,
    with_random_lora,
)

MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]])


def halting_model(family, **config):
    model = latent_model(family, num_latent_steps=4, **config)
    scramble(model.halt_head, std=0.5)
    # The middle of the first latents' confidences, so that some rows halt there and some do not.
    first = model.halt_head(generate(model, tokens=1).latent_states[:, 0]).detach()
    model.halt_head.ready.bias.data -= first.sort().values[1:3].mean()
    return model


def score(model, completions, mask=None, **settings):
    inputs = encode(model)
    return model.score(inputs.input_ids, completions, inputs.attention_mask, mask, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_score_gives_the_log_probabilities_and_states_of_generate(family):
    model = halting_model(family)
    ways = [{"halt_threshold": 0.5}, {"latent_iterations": 2}, {"num_latent_steps": 0}, {"reasoning": "explicit"}]
    for settings in ({}, *ways, {"reasoning": "mixed"}, {"latent_hook": lambda step, z: -z}):
        output = generate(model, tokens=4, **settings)
        tokens = output.sequences[:, -4:]
        scored = score(model, tokens, MASK, **settings)
        assert_close(scored.logprobs, logits_of(output).log_softmax(-1).gather(2, tokens[..., None])[..., 0] * MASK)
        assert_close(scored.latent_states, output.latent_states)
        assert scored.is_greedy.all() and torch.equal(scored.latent_counts, output.latent_counts)
        assert (len(set(output.latent_counts.tolist())) > 1) == ("halt_threshold" in settings)


@pytest.mark.parametrize("settings", [{"halt_threshold": 0.5}, {"latent_iterations": 4}], ids=["halting", "parallel"])
@pytest.mark.parametrize("family", [*FAMILIES, "falcon_h1"])
def test_scores_gradients_are_those_of_uncached_passes_over_single_rows(family, settings, monkeypatch):
    monkeypatch.setattr(latent_score, "CHUNK_LOGITS", 1000)
    model, tokens = (
        halting_model(family, base=RECURRENT if family == "falcon_h1" else {}),
        torch.arange(20, 36).view(4, 4),
    )
    scored, expected = score(model, tokens, MASK, **settings), 0
    for question, row, mask, count in zip(QUESTIONS, tokens, MASK, scored.latent_counts, strict=True):
        thought, row = uncached_thought(model, encode(model, question).input_ids[0], int(count))[0], row[: mask.sum()]
        logits = model.backbone(inputs_embeds=torch.cat([thought, model.embed(row[:-1])])[None], use_cache=False).logits
        expected += logits[0, -len(row) :].log_softmax(-1).gather(1, row[:, None]).sum()
    weights = [*model.backbone.parameters(), *model.thinker.parameters()]
    for ours, plain in zip(*(torch.autograd.grad(x, weights) for x in (scored.logprobs.sum(), expected)), strict=True):
        assert (ours - plain).norm() <= 1e-3 * plain.norm() + 1e-5


def test_without_a_mask_padding_is_inferred_or_refused():
    model, tokens = latent_model(), torch.arange(20, 36).view(4, 4)
    with pytest.raises(ValueError, match="pass attention_mask"):
        model.score(encode(model).input_ids, tokens)
    model.generation_config.eos_token_id = 2
    assert_close(model.score(encode(model).input_ids, tokens).logprobs, score(model, tokens).logprobs, 0)


def test_a_completion_may_be_padded_on_the_left():
    model, tokens = latent_model(), torch.arange(20, 36).view(4, 4)
    shifts = (1 - MASK).sum(1).tolist()

    def shifted(rows):
        return torch.stack([row.roll(shift) for row, shift in zip(rows, shifts, strict=True)])

    assert_close(score(model, shifted(tokens), shifted(MASK)).logprobs, shifted(score(model, tokens, MASK).logprobs))


@pytest.mark.parametrize("opener", ["", "<think>\n"])
def test_a_thinking_models_tags_are_fed_and_score_nothing(opener):
    model = trainer_for(chat_model(THINKING.replace("OPENER", opener)), rows=[CHAT]).model.eval()
    ids = model.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt").input_ids
    output = model.generate(ids, max_new_tokens=2, eos_token_id=None, return_dict_in_generate=True, output_logits=True)
    written, expected = output.sequences[:, ids.shape[1] :], logits_of(output).log_softmax(-1).amax(-1)
    assert_close(model.score(ids, written[:, -2:]).logprobs, expected)
    assert_close(model.score(ids, written).logprobs, torch.nn.functional.pad(expected, (written.shape[1] - 2, 0)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_ids": torch.ones(2, 1).long()}, "same batch"),
        ({"completion_ids": torch.ones(1, 200).long()}, "position limit is 128"),
        ({"completion_mask": torch.ones(1, 3)}, "its mask has"),
        ({"attention_mask": torch.tensor([[1, 0]])}, "padded on the right"),
        ({"early_exit": "skip"}, "full depth"),
        ({"top_k": 2}, "score got top_k"),
    ],
)
def test_what_score_cannot_do_is_refused(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        latent_model().score(**{"input_ids": torch.tensor([[3, 4]]), "completion_ids": torch.tensor([[5]])} | change)


@pytest.mark.slow
def test_score_works_without_the_package(tmp_path):
    (model := latent_model()).save_pretrained(tmp_path / "model")
    script = """
import torch
from transformers import AutoModel

model = AutoModel.from_pretrained("model", trust_remote_code=True)
logprobs = model.score(torch.tensor([[3, 4]]), torch.tensor([[5, 6]])).logprobs
print(json.dumps([logprobs.tolist(), logprobs.requires_grad]))
"""
    logprobs, has_gradient = run_outside(script, cwd=tmp_path)
    assert_close(torch.tensor(logprobs), model.score(torch.tensor([[3, 4]]), torch.tensor([[5, 6]])).logprobs)
    assert has_gradient


def test_the_chosen_answer_is_the_likeliest_with_its_end():
    model, choices = latent_model(), [["1", "2 3", "4"], ["5", "6"], ["1", "2", "3", "4"], ["0", "6 6"]]

    def likelihood(question, text):
        ids = torch.tensor([[*model.tokenizer(" " + text, add_special_tokens=False).input_ids, 1]])
        return model.score(encode(model, question).input_ids, ids).logprobs.sum()

    expected = [max(texts, key=lambda text: likelihood(q, text)) for q, texts in zip(QUESTIONS, choices, strict=True)]
    assert [one.answer for one in predict_choices(model, [{"prompt": q} for q in QUESTIONS], choices, 3)] == expected


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_with_its_adapters_disabled_the_model_is_its_base_and_then_itself_again(family):
    model, base = with_random_lora(latent_model(family)), backbone(family)
    inputs, before = encode(model), logits_of(generate(model))
    trainable = [weight.requires_grad for weight in model.parameters()]
    with model.disable_adapter():
        assert_close(model(**inputs).logits, base(**inputs).logits)
        assert torch.equal(*(one.generate(**inputs, max_new_tokens=3, pad_token_id=1) for one in (model, base)))
    assert torch.equal(logits_of(generate(model)), before)
    assert [weight.requires_grad for weight in model.parameters()] == trainable
    with pytest.raises(ValueError, match="no adapters"), model.merge_adapters().disable_adapter():
        pass


@pytest.mark.parametrize("setting", [{"num_latent_steps": 2}, {"reasoning": "latent"}, {"early_exit": "skip"}])
def test_forward_refuses_a_setting_that_it_would_ignore(setting):
    with pytest.raises(ValueError, match=f"would ignore {next(iter(setting))}"):
        latent_model()(torch.tensor([[3]]), **setting)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_forward_and_the_callers_backbone_compile_as_one_graph_even_after_exits_have_run(family):
    model = LatentForCausalLM.from_backbone(own := backbone(family), tokenizer())
    generate(model, "4", early_exit="verified", exit_threshold=0.0)
    ids = torch.tensor([[3, 4, 5]])
    for module in (model, own):
        assert_close(torch.compile(module, fullgraph=True, backend="eager")(ids).logits, own(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("only_decoder", [False, True])
def test_a_backbone_that_was_compiled_in_place_still_runs_the_latents(only_decoder):
    model = latent_model(base={"num_hidden_layers": 2})
    expected = logits_of(generate(model, "4", 3))
    (model.backbone.model if only_decoder else model.backbone).compile(backend="eager")
    model(torch.tensor([[3]]))
    assert_close(logits_of(generate(model, "4", 3)), expected)
