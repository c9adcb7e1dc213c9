import copy
from collections import Counter

import pytest
import torch
from datasets import Dataset
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, LogitsProcessorList, MinLengthLogitsProcessor

from hf_latent.model.generation.mixin import logger
from hf_latent.training.methods.token_exits import part

from ...helpers import (
    FAMILIES,
    QUESTIONS,
    UNUSUAL,
    assert_close,
    exit_tokens,
    generate,
    latent_model,
    logits_of,
    lora,
    scramble,
    tokenizer,
    trainer_for,
    with_random_gates,
)

SKIP = {"early_exit": "skip", "exit_threshold": 0.5}


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL, "phi"])
def test_the_short_head_gives_the_whole_heads_logits(family):
    model, states = with_random_gates(family, exit_vocab_size=7), torch.randn(3, 2, 32)
    # Phi's head has a bias.
    scramble(model.get_output_embeddings())
    with torch.no_grad():
        head = model.exit_head()
        for each in (states, 9 * states.flip(-1)):
            assert_close(head(each), model.readout(each)[..., exit_tokens(model)])
    assert (head.norm is None) == (family in ("gemma3_text", "granite"))


def test_a_head_with_an_adapter_is_computed_whole():
    model, states = with_random_gates("llama", exit_vocab_size=7), torch.randn(3, 32)
    plain = model.exit_head()(states)
    model.add_adapters(lora(target_modules=["lm_head"], init_lora_weights=False))
    assert_close(model.exit_head()(states), model.readout(states)[..., exit_tokens(model)])
    assert not torch.allclose(model.exit_head()(states), plain, atol=1e-2)


@pytest.mark.parametrize("early_exit", ["skip", "verified"])
def test_an_exit_multiplies_only_its_rows_of_the_head(early_exit):
    whole = len(tokenizer())
    model = with_random_gates("llama", exit_vocab_size=whole)
    torch.nn.init.zeros_(model.exit_gates[0].gate_proj.weight)
    torch.nn.init.constant_(model.exit_gates[0].gate_proj.bias, 20)

    generate(model, tokens=2, early_exit="skip")

    def count(size):
        model.config.exit_vocab_size = size
        with FlopCounterMode(display=False) as counter:
            # One token after the first can exit. A draft needs room for one more.
            generate(model, QUESTIONS[0], 2 if early_exit == "skip" else 3, early_exit=early_exit, eos_token_id=None)
        return counter.get_total_flops()

    # The exit's best token is in every list, so that all runs keep or reject the same draft.
    first = generate(model, QUESTIONS[0], 2, early_exit="skip").sequences[0, -1]
    model.exit_vocab.ranking.copy_(torch.arange(whole).roll(-int(first)))
    # A generation's first draft goes through the head twice, to check the direct route.
    assert count(whole) - count(5) == (1 if early_exit == "skip" else 2) * 2 * 32 * (whole - 5)


def test_a_sampled_token_that_exits_is_in_the_exit_vocabulary():
    model = with_random_gates("llama", exit_vocab_size=4)
    output = generate(model, tokens=30, do_sample=True, temperature=3.0, **SKIP)
    inside, exited = torch.isin(output.sequences[:, -30:], exit_tokens(model)), output.exit_depths < 4
    assert exited.any() and inside[exited].all() and not inside[~exited].all()


@pytest.mark.parametrize(
    "options",
    [
        {"prefix_allowed_tokens_fn": lambda *_: [9]},
        {"sequence_bias": [[[9], 100.0]]},
        {"suppress_tokens": [token for token in range(len(tokenizer())) if token != 9]},
        {"bad_words_ids": [[token] for token in range(len(tokenizer())) if token != 9]},
        {"logits_processor": LogitsProcessorList([MinLengthLogitsProcessor(50, 1)])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_steered_decoding_does_not_skip_and_says_so(options, monkeypatch):
    model, said = with_random_gates("llama", exit_vocab_size=4), []
    monkeypatch.setattr(logger, "warning_once", said.append)
    assert (generate(model, **SKIP).exit_depths < 4).any() and not said
    output = generate(model, **SKIP, **options)
    assert output.sequences.tolist() == generate(model, **options).sequences.tolist()
    assert (output.exit_depths == 4).all() and len(said) == 1 and next(iter(options)) in said[0]


def test_generating_again_follows_changed_weights_and_a_copy_follows_its_own():
    model = with_random_gates("llama", exit_vocab_size=20)
    generate(model, QUESTIONS[0], early_exit="verified", exit_threshold=0.5)
    before, twin, fresh = generate(model, **SKIP), copy.deepcopy(model), with_random_gates("llama", exit_vocab_size=20)
    scramble(model.backbone)
    fresh.load_state_dict(model.state_dict())
    assert_close(logits_of(generate(model, **SKIP)), logits_of(generate(fresh, **SKIP)))
    assert_close(logits_of(generate(twin, **SKIP)), logits_of(before))


@pytest.mark.parametrize("streams", [False, True])
def test_training_ranks_the_tokens_that_the_model_must_write(streams):
    rows = [{"prompt": "1 1 1 1 1 1 ?", "steps": [], "completion": text} for text in ("5 5 5 3", "3 5 5 3 3 6")]
    model = latent_model(num_latent_steps=0, exit_vocab_size=4)
    trainer_for(model, rows=Dataset.from_list(rows).to_iterable_dataset() if streams else rows).train()
    written = Counter(
        token for row in rows for token in [*tokenizer().tokenize(row["completion"]), tokenizer().eos_token]
    )
    assert tokenizer().convert_ids_to_tokens(exit_tokens(model)) == [token for token, _ in written.most_common()]
    assert sorted(model.exit_vocab.ranking.tolist()) == list(range(len(tokenizer())))


def test_the_ranking_of_a_large_set_is_not_that_of_its_start(monkeypatch):
    monkeypatch.setattr(part, "COUNTED_ROWS", 4)
    rows = [{"prompt": "1 ?", "steps": [], "completion": "2 2" if row < 4 else "5 5"} for row in range(16)]
    model = latent_model(num_latent_steps=0, exit_vocab_size=2)
    trainer_for(model, rows=rows).train()
    assert tokenizer().convert_ids_to_tokens(exit_tokens(model)) == [*tokenizer().tokenize(" 5"), tokenizer().eos_token]


def test_the_ranking_changes_only_when_exits_are_trained():
    model = with_random_gates("llama", exit_vocab_size=4)
    before = model.exit_vocab.ranking.tolist()
    trainer_for(model, gate_weight=0).train()
    trainer = trainer_for(model)
    assert model.exit_vocab.ranking.tolist() == before
    trainer.train()
    assert model.exit_vocab.ranking.tolist() != before


@pytest.mark.slow
def test_a_size_set_on_a_model_does_nothing_until_it_is_trained_and_then_survives_a_resume(tmp_path, monkeypatch):
    model, said = with_random_gates("llama"), []
    monkeypatch.setattr(logger, "warning_once", said.append)
    whole = logits_of(generate(model, **SKIP))
    model.config.exit_vocab_size = 4
    model.save_pretrained(tmp_path / "before")
    assert_close(logits_of(generate(AutoModel.from_pretrained(tmp_path / "before"), **SKIP)), whole)
    assert "until the exits are trained" in said[0]

    trainer_for(model, tmp_path / "run", save_strategy="steps", save_steps=1).train()
    resumed = AutoModel.from_pretrained(tmp_path / "before")
    trainer_for(resumed, tmp_path / "again").train(str(tmp_path / "run/checkpoint-1"))
    assert_close(resumed.state_dict(), model.state_dict())
    assert logits_of(generate(resumed, **SKIP)).isinf().any()
    with pytest.raises(ValueError, match="exit_vocab_size"):
        trainer_for(with_random_gates("llama"), tmp_path / "other").train(str(tmp_path / "run/checkpoint-1"))


def test_the_ranking_is_saved_and_its_size_can_be_overridden(tmp_path):
    model = with_random_gates("llama", exit_vocab_size=6, calibration={"rows": 1}, **SKIP)
    model.save_pretrained(tmp_path)
    assert_close(logits_of(generate(AutoModel.from_pretrained(tmp_path))), logits_of(generate(model)))
    wider = AutoModel.from_pretrained(tmp_path, exit_vocab_size=9)
    assert exit_tokens(wider).tolist() == model.exit_vocab.ranking[:9].tolist()
    assert wider.config.calibration is None and wider.config.early_exit == "off"
    assert logits_of(generate(AutoModel.from_pretrained(tmp_path, exit_vocab_size=None), **SKIP)).isfinite().all()


@pytest.mark.parametrize("size", [0, 1, 2.5, 10**6])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="exit_vocab_size"):
        latent_model(exit_vocab_size=size)
