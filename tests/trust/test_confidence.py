"""An answer's confidence, against the model's own logits; and the promise of a bound on errors."""

import json
import math

import numpy as np
import pytest
import torch

from hf_latent import LatentConfig, LatentForCausalLM
from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import Prediction, calibrate_errors, predict, predict_choices, summarize
from hf_latent.evaluation.calibration.errors import bound_errors

from ..helpers import (
    QUESTIONS,
    assert_close,
    doubts,
    encode,
    latent_model,
    trainer_for,
    uncached_thought,
    warnings_of,
    with_random_gates,
    with_random_halting,
    with_split_flags,
)


def answers(model, questions=QUESTIONS, **options):
    inputs = encode(model, questions)
    output = model.generate(**inputs, **{"max_new_tokens": 5, "return_dict_in_generate": True} | options)
    return output, output.sequences[:, inputs.input_ids.shape[1] :].tolist()


@torch.no_grad()
def logprobs_of(model, question, tokens, thinks=True):
    """From one uncached pass."""
    ids, tokens = encode(model, question).input_ids[0], torch.tensor(tokens)
    embeds = torch.cat([uncached_thought(model, ids)[0] if thinks else model.embed(ids), model.embed(tokens[:-1])])
    logits = model.backbone(inputs_embeds=embeds[None], use_cache=False).logits[0, -len(tokens) :]
    return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


@pytest.mark.parametrize("reasoning", ["latent", "explicit"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 0.5, "top_k": 3, "num_return_sequences": 2},
        {"repetition_penalty": 5.0},
        {"prefix_allowed_tokens_fn": lambda *_: [7]},
        {"num_beams": 3, "num_return_sequences": 2},
        {"early_exit": "verified", "exit_threshold": 0.1},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=lambda options: next(iter(options), "greedy"),
)
def test_it_is_the_models_own_probability_of_the_answer_however_that_was_chosen(reasoning, options):
    model = with_random_gates("llama")
    output, rows = answers(model, reasoning=reasoning, eos_token_id=None, **options)
    for index, tokens in enumerate(rows):
        expected = logprobs_of(model, QUESTIONS[index * 4 // len(rows)], tokens, reasoning == "latent").sum()
        assert_close(output.confidence[index].log(), expected, 2e-3)
    assert output.logits is None


def test_it_counts_the_eos_and_not_the_padding_after_it():
    model = latent_model()
    row, (_, eos, *_) = next(found for found in enumerate(answers(model)[1]) if found[1][0] != found[1][1])
    for options in ({"eos_token_id": eos, "pad_token_id": eos}, {"eos_token_id": eos, "pad_token_id": 9}):
        output, rows = answers(model, **options)
        assert len(rows[row]) == 5
        assert_close(output.confidence[row].log(), logprobs_of(model, QUESTIONS[row], rows[row][:2]).sum())


def test_a_row_that_a_stop_string_ends_has_the_same_confidence_in_a_batch():
    model = latent_model()
    options = {"stop_strings": [model.tokenizer.decode(answers(model)[1][3][:2])], "tokenizer": model.tokenizer}
    (alone, (tokens,)), (batch, _) = answers(model, QUESTIONS[3:], **options), answers(model, **options)
    assert len(tokens) == 2
    assert_close(batch.confidence[3].log(), alone.confidence[0].log())


def test_a_written_chain_counts_by_its_least_likely_token():
    model = latent_model()
    (tokens,) = answers(model, QUESTIONS[:1], reasoning="explicit")[1]
    model.config.cue_ids, expected = tokens[1:3], logprobs_of(model, QUESTIONS[0], tokens, thinks=False)
    output, _ = answers(model, QUESTIONS[:1], reasoning="explicit")
    assert_close(output.confidence[0].log(), expected[:3].min() + expected[3:].sum())


def test_a_choice_has_its_own_probability():
    model = latent_model()
    (found,) = predict_choices(model, [{"prompt": QUESTIONS[0]}], [["1", "2"]])
    assert math.log(found.confidence) == pytest.approx(
        float(logprobs_of(model, QUESTIONS[0], found.token_ids).sum()), abs=1e-3
    )


def halting_model():
    model = with_random_halting(num_latent_steps=3)
    model.config.halt_threshold = model.config.trained_halt_threshold = 0.5
    return model


def test_latents_that_ran_out_before_they_halted_are_cut_off_and_have_no_confidence():
    model = halting_model()
    free, _ = answers(model, halt_threshold=None, max_new_tokens=1)
    never_ready = (model.halt_head(free.latent_states).amax(1) < 0).tolist()
    assert 0 < sum(never_ready) < 4 and not free.ran_out.any()
    # Every reply ends at once, so only its latents can have been cut off.
    model.generation_config.eos_token_id = sorted({row[0] for row in answers(model)[1]})
    found = predict(model, QUESTIONS)
    assert [one.cut_off for one in found] == [one.confidence == 0 for one in found] == never_ready
    assert "ran out" in warnings_of(lambda: model.generate(**encode(model)))


def test_latents_that_were_not_trained_to_halt_never_run_out():
    assert not answers(with_random_halting(halt_threshold=1.0))[0].ran_out.any()


@pytest.mark.parametrize("reasoning", ["latent", "auto", "explicit"])
def test_continuous_batching_gives_the_same_confidence_and_flags(reasoning):
    model = with_split_flags(halting_model())
    options = {"reasoning": reasoning, "max_new_tokens": 5, "min_confidence": model.config.error_bound["unsure_below"]}
    found, expected = (predict(model, QUESTIONS, continuous_batching=on, **options) for on in (True, False))
    outcomes = [[(one.token_ids, one.used_chain, *doubts(one)) for one in both] for both in (found, expected)]
    assert outcomes[0] == outcomes[1]
    assert reasoning == "explicit" or {one.unsure for one in found} == {one.unfamiliar for one in found} == {
        True,
        False,
    }


@pytest.mark.parametrize("rounding", [1, 8], ids=["ties", "no ties"])
@pytest.mark.parametrize("max_error_rate", [0.05, 0.1, 0.2])
def test_a_bound_keeps_its_promise_in_a_simulation_where_the_best_sample_threshold_does_not(max_error_rate, rounding):
    rng, trials = np.random.default_rng(0), 300
    population = rng.random(100_000).round(rounding)

    def error_rate(confidences):
        """The model is overconfident."""
        return 0.02 + 0.7 * (1 - confidences) ** 2

    def breaks_promise(threshold):
        return (kept := population[population >= threshold]).size and error_rate(kept).mean() > max_error_rate

    broken, naively_broken, coverage = 0, 0, 0
    for _ in range(trials):
        confidences = np.sort(rng.choice(population, 600))[::-1]
        scores = rng.random(600) > error_rate(confidences)
        chosen = bound_errors(confidences.tolist(), scores.tolist(), max_error_rate, 0.9).chosen
        within = np.flatnonzero(np.cumsum(~scores) <= max_error_rate * np.arange(1, 601))
        broken, coverage = broken + breaks_promise(chosen.unsure_below), coverage + chosen.coverage / trials
        naively_broken += breaks_promise(confidences[within[-1]]) if within.size else 0
    assert broken <= 0.1 * trials and naively_broken > 0.3 * trials
    assert coverage > {0.05: 0, 0.1: 0.2, 0.2: 0.7}[max_error_rate]


ROWS = generate_rows("chain", "test", 120)


def test_the_command_stores_a_threshold_below_which_answers_are_unsure(tmp_path, capsys, monkeypatch):
    folder, model, rows = tmp_path, latent_model(), ROWS
    model.generation_config.max_new_tokens = 1
    model.save_pretrained(folder / "model")
    found, weights = predict(model, rows), (folder / "model/model.safetensors").stat().st_mtime_ns
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # False would read as sure.
    assert {one.unsure for one in found} == {None}
    # The more confident half is right.
    median = np.median([one.confidence for one in found])
    scores = iter([one.confidence > median for one in found])
    monkeypatch.setattr("hf_latent.cli.calibrate.load_scorer", lambda _: lambda *_: next(scores))
    assert main(["calibrate", str(folder / "model"), str(folder / "rows.jsonl"), "--max_error_rate", "0.1"]) == 0
    assert (
        "50% of these" in capsys.readouterr().out and (folder / "model/model.safetensors").stat().st_mtime_ns == weights
    )
    model = LatentForCausalLM.from_pretrained(folder / "model")
    assert [one.unsure for one in predict(model, rows)] == [one.confidence < median for one in found]
    assert model.config.familiar["questions"] == 120
    assert LatentForCausalLM.from_pretrained(folder / "model", num_latent_steps=2).config.error_bound is None
    trainer_for(model).train()
    assert model.config.error_bound is None


def test_where_no_threshold_keeps_the_promise_every_answer_is_unsure():
    model, rows = latent_model(), [row | {"completion": "never"} for row in ROWS]
    model.get_output_embeddings().weight.data *= 1e4
    calibrate_errors(model, rows, 0.1, max_new_tokens=1).apply(model.config)
    found = predict(model, rows, max_new_tokens=1)
    assert all(one.unsure for one in found) and max(one.confidence for one in found) == 1


def test_too_few_different_questions_or_a_rate_that_is_no_share_are_refused():
    spaced = [row | {"prompt": row["prompt"] + " " * spaces} for row in ROWS[:20] for spaces in range(10)]
    for repeats in (ROWS[:20] * 10, spaced):
        with pytest.raises(ValueError, match=r"20 rows cannot show .* give 104 or more"):
            calibrate_errors(latent_model(), repeats, 0.05)
    with pytest.raises(ValueError, match="max_error_rate is 5"):
        calibrate_errors(latent_model(), ROWS, 5)


def test_a_calibration_that_changes_the_answers_drops_the_bound():
    config = LatentConfig(error_bound={"unsure_below": 0.5})
    config.take_calibration({"halt_threshold": None})
    assert config.error_bound
    config.take_calibration({"halt_threshold": 0.5})
    assert config.error_bound is None


def test_accuracy_against_coverage_takes_the_most_confident_answers_first():
    found = [Prediction("", "", [1], [1], 0, False, 0, confidence=value) for value in (0.1, 0.9, 0.5, 0.7)]
    points = summarize(found, [0, 1, 0, 1])["by_coverage"]
    assert [(point["coverage"], point["accuracy"]) for point in points[2:]] == [(0.75, 2 / 3), (0.5, 1), (0.25, 1)]
