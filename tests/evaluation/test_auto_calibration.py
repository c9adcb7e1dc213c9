"""Calibrating "auto" against the written chain, and answering by continuous batching."""

from statistics import median

import pytest
from transformers import AutoModel

from hf_latent.evaluation import Prediction, auto_calibration, calibrate, calibrate_auto, continuous, predict
from hf_latent.evaluation.auto_calibration import AutoSetting
from hf_latent.hub.cards import store_calibration

from ..helpers import QUESTIONS, latent_model, with_random_halting


def answering(monkeypatch, chain_answer="right"):
    """Of 400 rows, the latents get the 100 with a confidence of 0.65 wrong. The rest are at 0.92."""

    def answers(model, rows, batch_size, min_confidence=None, **options):
        if min_confidence == 1:
            return [Prediction(chain_answer, "", [0] * 20, [4] * 20, 3, False, 0, True, 0.9) for _ in rows]
        outcomes = (("right", 0.92) if row % 4 else ("wrong", 0.65) for row in rows)
        return [Prediction(text, "", [0], [4], 3, False, 0, None, confidence) for text, confidence in outcomes]

    monkeypatch.setattr(auto_calibration, "predict", answers)


def test_the_cheapest_setting_that_keeps_the_chains_answers_is_stored(monkeypatch, tmp_path):
    answering(monkeypatch)
    (model := latent_model(early_exit="skip")).save_pretrained(tmp_path)
    result = calibrate_auto(model, range(400))
    assert (result.chosen.setting, result.chosen.used_chain) == (AutoSetting(0.9), 0.25)
    assert (AutoSetting(0.6), 0.25) in [(one.setting, one.changed) for one in result.trials if not one.holds]
    store_calibration(tmp_path, [result], None)
    config = (loaded := AutoModel.from_pretrained(tmp_path)).config
    assert (config.reasoning, config.min_confidence, config.early_exit) == ("auto", 0.9, "off")
    with pytest.raises(ValueError, match="use calibrate_auto"):
        calibrate(loaded, range(400))
    assert AutoModel.from_pretrained(tmp_path, min_confidence=0.1).config.calibration is None


def test_too_few_rows_and_a_chain_without_answers_are_refused(monkeypatch):
    answering(monkeypatch, chain_answer="")
    with pytest.raises(ValueError, match="at least 149 rows"):
        calibrate_auto(latent_model(), range(148))
    with pytest.raises(ValueError, match="nothing to fall back on"):
        calibrate_auto(latent_model(), range(400))


@pytest.mark.parametrize("tags", [{}, {"cue_ids": [20, 21], "think_open_ids": [19], "think_close_ids": [20]}])
@pytest.mark.parametrize("reasoning", ["latent", "explicit", "auto"])
def test_predictions_are_the_same_by_continuous_batching(reasoning, tags):
    model = with_random_halting(**tags)
    options = {"reasoning": reasoning, "halt_threshold": 0.5, "max_new_tokens": 5}
    options["min_confidence"] = median(one.confidence for one in predict(model, QUESTIONS, **options))
    batched, plain = (predict(model, QUESTIONS, 3, continuous_batching=way, **options) for way in (True, False))
    for ours, theirs in zip(batched, plain, strict=True):
        assert vars(ours) == vars(theirs) | {
            "seconds": ours.seconds,
            "confidence": pytest.approx(theirs.confidence, rel=1e-2),
        }
    assert {one.used_chain for one in plain} == ({True, False} if reasoning == "auto" else {None})


def test_continuous_batching_is_chosen_only_where_it_gains_and_honours_every_option(monkeypatch):
    model, uses = latent_model(), continuous.uses_continuous_batching
    assert not uses(model, 16, {})
    monkeypatch.setattr(continuous, "NARROWEST_MODEL", 0)
    assert uses(model, 16, {"do_sample": True}) and not uses(model, 1, {}) and not uses(latent_model("bloom"), 16, {})
    for options in ({"repetition_penalty": 2.0}, {"early_exit": "skip"}, {"latent_hook": print}):
        assert not uses(model, 16, options)
        with pytest.raises(ValueError, match="cannot honour"):
            predict(model, QUESTIONS, continuous_batching=True, **options)
