from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from transformers import AutoModel

from hf_latent.evaluation import calibrate
from hf_latent.evaluation.calibration import thresholds
from hf_latent.evaluation.calibration.budgeted_answers import ThresholdChoice
from hf_latent.evaluation.risk import learn_then_test, p_value, rows_needed

from ..helpers import latent_model, with_random_halting

RISKS = (0.0, 0.01, 0.02, 0.035, 0.0505, 0.055, 0.07, 0.2)
ROWS = [f"{a} + {b} ?" for a in range(5) for b in range(4)]


@pytest.mark.slow
@pytest.mark.parametrize("fractional", [False, True])
def test_the_tolerance_is_exceeded_no_more_often_than_allowed_and_a_saving_is_mostly_chosen(fractional):
    rng, chosen, trials = np.random.default_rng(0), [], 1000

    def losses(setting):
        risk = RISKS[setting[1]]
        return (rng.random(400) < 2 * risk) * rng.random(400) if fractional else rng.random(400) < risk

    for _ in range(trials):
        verdicts = learn_then_test(
            [[(kind, index) for index in range(len(RISKS))] for kind in range(3)], losses, 0.05, 0.9
        )
        chosen.append(max((RISKS[index] for (_, index), verdict in verdicts.items() if verdict.holds), default=0))
    assert np.mean(np.array(chosen) > 0.05) <= 0.1
    assert np.mean(np.array(chosen) >= 0.02) > 0.8


def test_the_p_value_of_binary_losses_is_the_exact_binomial_one():
    assert p_value([1] * 3 + [0] * 97, 0.1) == pytest.approx(binomtest(3, 100, 0.1, alternative="less").pvalue)


def test_too_few_rows_says_how_many_are_needed():
    assert rows_needed(0.05, 0.95, 1) == 59
    assert p_value([0] * 80, 0.05) <= 0.05 / 3 < p_value([0] * 79, 0.05)
    with pytest.raises(ValueError, match="at least 80 rows, but there are 20"):
        calibrate(latent_model(), ROWS)


@pytest.mark.parametrize(
    ("layer_cost", "mode"), [(1.0, "skip"), (-1.0, "off")], ids=["exits are faster", "exits are slower"]
)
def test_the_clock_decides_among_the_settings_that_hold(monkeypatch, layer_cost, mode):
    model, predict = latent_model(num_latent_steps=0), thresholds.predict
    model.exit_gates[2].gate_proj.bias.data.fill_(1.6)
    # The last layer does nothing, so leaving before it changes no answer; leaving after the first does.
    model.backbone.model.layers[3].mlp.down_proj.weight.data.zero_()
    model.backbone.model.layers[3].self_attn.o_proj.weight.data.zero_()
    model.exit_gates[0].gate_proj.bias.data.fill_(0.6)

    def clocked(*args, **options):
        predictions = predict(*args, **options)
        for one in predictions:
            one.seconds = 40 + (options["early_exit"] == "skip") * layer_cost * sum(
                depth - 4 for depth in one.exit_depths
            )
        return predictions

    monkeypatch.setattr(thresholds, "predict", clocked)
    monkeypatch.setattr(thresholds, "TIMED_REPEATS", 1)
    result = calibrate(model, ROWS, tolerance=0.2, max_new_tokens=4, batch_size=20)
    assert result.chosen.setting == (ThresholdChoice("skip", 0.8) if mode == "skip" else ThresholdChoice())
    assert [trial.setting for trial in result.trials if not trial.holds] == [ThresholdChoice("skip", 0.5)]
    assert [trial.setting for trial in result.trials if trial.speedup][:2] == [
        ThresholdChoice(),
        ThresholdChoice("skip", 0.8),
    ]
    result.apply(model.config)
    assert (model.config.early_exit, model.config.calibration["tolerance"]) == (mode, 0.2)


def test_halting_that_holds_and_saves_latents_is_chosen_whatever_the_clock_says(monkeypatch):
    model, predict = latent_model(exit_layers=[]), thresholds.predict
    model.halt_head.ready.bias.data.fill_(9.0)

    def slow_when_halting(*args, **options):
        predictions = predict(*args, **options)
        for one in predictions:
            one.seconds, one.text = 1 + bool(options["halt_threshold"]), "the same"
        return predictions

    monkeypatch.setattr(thresholds, "predict", slow_when_halting)
    monkeypatch.setattr(thresholds, "TIMED_REPEATS", 1)
    chosen = calibrate(model, ROWS, tolerance=0.2, max_new_tokens=1, batch_size=20).chosen
    assert (chosen.latents, chosen.speedup) == (1, 0.5)


@pytest.mark.parametrize("harmless", [True, False])
def test_with_every_kind_of_exit_it_costs_at_most_five_batched_evaluations(monkeypatch, harmless):
    model, predict, sizes = with_random_halting(num_latent_steps=4, latent_exits=True), thresholds.predict, []
    for gate in (*model.exit_gates, *model.latent_exits.gates.values()):
        gate.gate_proj.bias.data.fill_(9.0)

    def counted(model, rows, batch_size, **options):
        sizes.extend([batch_size] * len(rows))
        predictions = predict(model, rows, batch_size, **options)
        return [replace(one, text="the same") for one in predictions] if harmless else predictions

    monkeypatch.setattr(thresholds, "predict", counted)
    result = calibrate(model, ROWS * 3, tolerance=0.2, max_new_tokens=3, batch_size=60)
    assert 2 * 60 < len(sizes) + sizes.count(1) <= 5 * 60
    boldest = ThresholdChoice("skip", 0.5, 0.5, 0.9)
    assert any(trial.holds and trial.setting == boldest for trial in result.trials) == harmless
    # A setting that has failed is not answered to the end, which leaves time for the smaller mixes.
    assert harmless or sum(not trial.holds for trial in result.trials) > 3


@pytest.mark.parametrize("option", [{"reasoning": "explicit"}, {"num_latent_steps": 1}, {"skip_min_probability": 0.5}])
def test_an_option_that_the_stored_choice_would_not_keep_is_refused(option):
    with pytest.raises(ValueError, match=f"set {next(iter(option))} in model.config"):
        calibrate(latent_model(), ROWS, tolerance=0.2, **option)


def test_texts_that_never_reach_their_cue_count_as_changed(monkeypatch):
    model = latent_model(reasoning="explicit", exit_layers=[0])
    model.exit_gates[0].gate_proj.bias.data.fill_(9.0)
    monkeypatch.setattr(thresholds, "TIMED_REPEATS", 1)
    result = calibrate(model, ROWS, tolerance=0.2, max_new_tokens=4, batch_size=20)
    assert [(trial.holds, trial.changed > 0.2) for trial in result.trials if trial.setting.early_exit == "skip"] == [
        (False, True)
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ({}, (True, "skip", 0.6, 0.9)),
        ({"exit_threshold": 0.1}, (False, "skip", 0.1, 0.9)),
        ({"skip_min_probability": 0.1}, (False, "skip", 0.6, 0.9)),
        ({"num_latent_steps": 2}, (False, "off", 0.85, None)),
        ({"reasoning": "explicit", "exit_threshold": 0.1}, (False, "off", 0.1, None)),
    ],
)
def test_an_override_voids_the_calibration_that_it_touches(tmp_path, override, expected):
    calibrated = {"calibration": {"rows": 99}, "early_exit": "skip", "exit_threshold": 0.6, "halt_threshold": 0.9}
    latent_model(**calibrated).save_pretrained(tmp_path)
    config = AutoModel.from_pretrained(tmp_path, **override).config
    assert (bool(config.calibration), config.early_exit, config.exit_threshold, config.halt_threshold) == expected
