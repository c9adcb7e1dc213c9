import numpy as np
import pytest
from scipy import stats

from hf_latent.comparison.dial import recommend_point
from hf_latent.comparison.recommendation import recommend
from hf_latent.data.holdout import question_groups
from hf_latent.evaluation.paired import by_group, paired_difference
from hf_latent.evaluation.verdict import latents_verdict

MARGIN = 0.03
NAMES = ("answer_only", "latent", "chain")


def right(count, rows, first=0):
    return [float(first <= row < first + count) for row in range(rows)]


@pytest.mark.parametrize(("wins", "rows"), [(0, 20), (0, 300), (12, 100)])
def test_with_no_losses_the_upper_end_is_clopper_and_pearsons(wins, rows):
    exact = stats.binomtest(wins, rows).proportion_ci(0.95, "exact").high
    found = paired_difference(right(wins, rows), [0] * rows)
    assert found.mean == wins / rows and found.high == pytest.approx(exact, rel=0.03)


def test_on_many_rows_the_interval_is_the_paired_t_interval():
    rng = np.random.default_rng(0)
    scores = rng.random(5000)
    others = (scores + rng.normal(-0.05, 0.2, 5000)).clip(0, 1)
    expected = stats.ttest_rel(scores, others).confidence_interval()
    assert paired_difference(scores, others)[1:] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("correct", "rows", "choice"),
    [
        ((500, 500, 500), 500, "answer_only"),
        ((70, 500, 498), 500, "latent"),
        ((70, 497, 500), 500, "latent"),
        ((70, 400, 500), 500, "chain"),
        ((20, 20, 20), 20, "undecided"),
        ((3, 20, 20), 20, "undecided"),
    ],
)
def test_the_fastest_model_within_the_margin_is_chosen(correct, rows, choice):
    assert recommend({name: right(count, rows) for name, count in zip(NAMES, correct, strict=True)}).choice == choice


def test_the_rows_that_it_asks_for_would_decide_and_a_quarter_of_them_would_not():
    def at(rows):
        return recommend({"latent": right(rows * 9 // 10, rows), "chain": right(rows * 9 // 10, rows, rows // 20)})

    needed = at(20).rows_needed
    assert (at(20).in_doubt, at(needed).choice, at(needed // 4).choice) == ("latent", "latent", "undecided")
    assert recommend({"latent": right(97, 100), "chain": right(100, 100)}).rows_needed is None


# The accuracies from the fastest model on. Each has a gap on the margin or just past it, where a mistake is likeliest.
@pytest.mark.parametrize(
    ("accuracies", "truth"),
    [
        ((0.97, 1.0, 1.0), "answer_only"),
        ((0.969, 1.0, 1.0), "latent"),
        ((0.77, 0.8, 0.8), "answer_only"),
        ((0.769, 0.77, 0.8), "latent"),
        ((0.769, 0.769, 0.8), "chain"),
        ((0.1, 0.47, 0.5), "latent"),
    ],
)
@pytest.mark.parametrize(
    "rows", [20, pytest.param(200, marks=pytest.mark.slow), pytest.param(2000, marks=pytest.mark.slow)]
)
def test_in_a_simulation_the_rule_errs_at_most_one_time_in_twenty(accuracies, truth, rows, monkeypatch):
    # The search for the rows needed is not on trial.
    monkeypatch.setattr("hf_latent.comparison.recommendation.MAX_ROWS", 0)
    rng, trials, choices = np.random.default_rng(0), 400, []
    for _ in range(trials):
        # Half of the rows are equally hard for all models, and on the others they err independently.
        luck = np.where(rng.random(rows) < 0.5, rng.random(rows), rng.random((3, rows)))
        scores = (luck < np.array(accuracies)[:, None]).tolist()
        choices.append(recommend(dict(zip(NAMES, scores, strict=True)), MARGIN).choice)
    assert sum(choice not in (truth, "undecided") for choice in choices) <= 0.05 * trials


@pytest.mark.parametrize("as_turns", [False, True])
def test_in_a_simulation_repeats_and_turns_are_no_new_evidence(as_turns, monkeypatch):
    monkeypatch.setattr("hf_latent.comparison.recommendation.MAX_ROWS", 0)
    rng, owners = np.random.default_rng(0), np.arange(400) % 40
    rows = [
        {"prompt": f"q{n}", "conversation": at} if as_turns else {"prompt": f"q{at}"} for n, at in enumerate(owners)
    ]
    groups, grouped, naive = question_groups(rows), 0, 0
    for _ in range(200):
        # The faster model is 4 points behind, so it is the wrong choice.
        scores = dict(zip(NAMES[1:], (rng.random((2, 40)) < [[0.96], [1]])[:, owners].tolist(), strict=True))
        naive += recommend(scores, MARGIN).choice == "latent"
        grouped += (
            recommend({name: by_group(found, groups) for name, found in scores.items()}, MARGIN).choice == "latent"
        )
    assert grouped <= 0.05 * 200 < naive


@pytest.mark.parametrize(
    ("others", "rows", "matter"), [(0.15, 200, True), (0.975, 200, False), (0.975, 20_000, False), (0.0, 4, False)]
)
def test_latents_matter_only_if_they_clearly_beat_another_questions(others, rows, matter):
    controls = {"no_latents": right(0, rows), "noise": right(0, rows), "other_latents": right(others * rows, rows)}
    verdict = latents_verdict(right(0.98 * rows, rows), controls)
    assert verdict["matter"] == matter == ("The latents matter" in verdict["text"])


@pytest.mark.parametrize(("chain_right", "expected"), [(950, (0.7, True)), (1000, (0.9, False))])
def test_the_point_on_the_dial_is_the_fastest_that_is_shown_to_be_within_the_margin(chain_right, expected):
    def scores(right):
        return [1.0] * right + [0.0] * (1000 - right)

    right = {0.5: 800, 0.7: 945, 0.9: 950, 1.0: 500}
    points = {value: {"latency": {"median": value}, "accuracy": right[value] / 1000, "speed": 1} for value in right}
    found = recommend_point(
        points, {value: scores(right[value]) for value in right}, {"chain": scores(chain_right)}, 0.9, 0.03
    )
    assert (found["recommended"], found["is_shown"]) == expected
