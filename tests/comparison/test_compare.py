import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from hf_latent import LatentForCausalLM, LatentTrainer, compare
from hf_latent.cli import main
from hf_latent.comparison.exports import export_all
from hf_latent.comparison.page import render_comparison
from hf_latent.data.tasks import generate_rows
from hf_latent.engines.pytorch import TorchEngine
from hf_latent.evaluation import Prediction, predict
from hf_latent.evaluation.timing import count_passes, fastest_lookup

from ..helpers import QUESTIONS, arguments, backbone, fine_tuned, latent_model, lora, tokenizer, with_random_halting

KINDS = ("latent", "chain", "answer_only")
TRAIN, TEST = generate_rows("chain3", size=8), generate_rows("chain3", "test", 4)


def run(folder, model="tiny", train=TRAIN, test=TEST, args=None, **options):
    args = arguments(folder, **{"max_steps": 4, "max_new_tokens": 24} | (args or {}))
    return compare(model, args, train, test, timed_rows=2, **options)


def weights(folder):
    return {kind: (folder / kind / "model.safetensors").read_bytes() for kind in KINDS}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("compare"))
    return folder


def test_three_kinds_of_model_get_equal_updates_and_none_that_has_learnt_nothing_is_recommended(done):
    report = json.loads((done / "comparison.json").read_text())
    configs = [LatentForCausalLM.from_pretrained(done / kind).config for kind in KINDS]
    assert [(config.num_latent_steps, config.is_readable, config.reasoning) for config in configs] == [
        (68, True, "latent"),
        (0, False, "explicit"),
        (0, False, "latent"),
    ]
    assert [report["models"][kind]["training"]["updates"] for kind in KINDS] == [4, 4, 4]
    assert (report["recommendation"], report["rows_needed"]) == ("undecided", None)
    assert report["reason"].startswith("Use none of them")
    assert all(0 < model["latency"]["median"] <= model["latency"]["p95"] for model in report["models"].values())
    assert len((done / "predictions.jsonl").read_text().splitlines()) == 3 * len(TEST)


@pytest.mark.slow
def test_a_few_rows_decide_nothing_between_good_models(done, tmp_path):
    report = run(tmp_path, checkpoints={kind: done / kind for kind in KINDS}, scorer=lambda answer, reference: 1.0)
    assert (
        report["recommendation"] == "undecided" and f"{report['rows_needed']:,} questions would do" in report["reason"]
    )


@pytest.mark.slow
def test_an_interrupted_comparison_resumes_to_the_same_weights(done, tmp_path, monkeypatch):
    step, seen = LatentTrainer.training_step, []

    def counted(trainer, *args):
        seen.append((Path(trainer.args.output_dir).name, trainer.state.global_step))
        if len(seen) == 8:
            raise KeyboardInterrupt
        return step(trainer, *args)

    monkeypatch.setattr(LatentTrainer, "training_step", counted)
    saving = {"save_strategy": "steps", "save_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, args=saving)
    before = json.loads((tmp_path / "chain/checkpoint-2/results.json").read_text())["training_seconds"]
    report = run(tmp_path, args=saving)
    assert seen[8:] == [("chain", 2), ("chain", 3), *(("answer_only", update) for update in range(4))]
    assert weights(tmp_path) == weights(done) and report["models"]["chain"]["training"]["seconds"] > before > 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"args": {"learning_rate": 0.5}}, "learning_rate"),
        ({"train": TRAIN[1:]}, "training rows"),
        ({"eval_dataset": TRAIN[:2]}, "held-out rows"),
        ({"args": {"dataloader_drop_last": True}}, "dataloader_drop_last"),
        ({"peft_config": lora()}, "lora"),
        ({"model_options": {"cue": "=>"}}, "model option"),
    ],
)
def test_models_from_other_settings_are_neither_reused_nor_replaced(change, named, done):
    before = weights(done)
    with pytest.raises(FileExistsError, match=f"with another {named};"):
        run(done, **change)
    assert weights(done) == before


@pytest.mark.slow
def test_a_stream_or_a_base_that_has_changed_is_not_taken_for_the_same(done, tmp_path, capsys):
    def again(rows):
        stream, given = Dataset.from_list(rows).to_iterable_dataset(), {kind: done / kind for kind in KINDS[:2]}
        run(tmp_path / "out", tmp_path / "base", stream, checkpoints=given)

    backbone().save_pretrained(tmp_path / "base"), tokenizer().save_pretrained(tmp_path / "base")
    again(TRAIN), again(TRAIN)
    assert capsys.readouterr().out.count("already in") == 1
    with pytest.raises(FileExistsError, match="another training rows"):
        again([*TRAIN[:-1], TRAIN[-1] | {"completion": "0 0"}])
    backbone(initializer_range=0.3).save_pretrained(tmp_path / "base")
    with pytest.raises(FileExistsError, match="another state of the base model"):
        again(TRAIN)


@pytest.mark.parametrize("name", ["predictions.jsonl", "chain/README.md", "latent/config.json", "chain/checkpoint-5/a"])
def test_what_compare_did_not_make_is_never_replaced(name, tmp_path):
    (mine := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("{}")
    with pytest.raises(FileExistsError, match="another output_dir"):
        run(tmp_path, args={"overwrite_output_dir": True})
    assert mine.read_text() == "{}"


@pytest.mark.engines
def test_an_export_is_replaced_only_if_compare_made_all_of_it(done, tmp_path, monkeypatch):
    def export(checkpoint, target, *_):
        target.mkdir()
        (target / "model.gguf").write_text("new")

    def target():
        return Path(export_all({"latent": str(done / "latent")}, tmp_path, "f16", None)["latent"])

    monkeypatch.setattr("hf_latent.engines.llamacpp.exporting.export_gguf", export)
    assert target() == target() == tmp_path / "latent-f16"
    (mine := tmp_path / "latent-f16/notes.txt").write_text("mine")
    assert target() == target() == tmp_path / "latent-f16-2" and mine.exists()


@pytest.mark.slow
def test_a_repeated_question_and_a_conversation_count_once(done, tmp_path):
    def scorer(answer, reference):
        return reference == "right"

    rows = [TEST[0] | {"completion": "right"}] * 30 + [TEST[1]] + [row | {"conversation": "c"} for row in TEST[2:]]
    report = run(tmp_path, test=rows, checkpoints={kind: done / kind for kind in KINDS}, scorer=scorer)
    assert (report["rows"], report["questions"], report["controls"]["rows"]) == (33, 3, 3)
    assert report["models"]["chain"]["accuracy"] == pytest.approx(1 / 3) and report["differences"][0]["high"] > 0.5
    assert "confusion" in report["models"]["chain"] and "Each label" in (tmp_path / "comparison.html").read_text()


@pytest.mark.slow
def test_the_baselines_share_the_lower_rate_of_readable_latents(tmp_path):
    """The tiny model's weights have half the usual spread."""
    rate = pytest.approx(1.5e-3 / 2, rel=0.01)
    args = {"latent_training": "readable", "learning_rate": None, "max_steps": 1, "max_new_tokens": 2}
    run(tmp_path, args=args, peft_config=lora(), test=TEST[:2])
    rates = [json.loads((tmp_path / kind / "results.json").read_text())["settings"]["learning_rate"] for kind in KINDS]
    assert rates == [rate] * 3
    # A given model's last run may have been a short one, at a rate from which a new baseline would learn nothing.
    stored = json.loads((path := tmp_path / "latent/results.json").read_text())
    path.write_text(json.dumps(stored | {"settings": stored["settings"] | {"learning_rate": 1e-9}}))
    given = {kind: tmp_path / kind for kind in KINDS[:2]}
    run(tmp_path / "again", args=args, peft_config=lora(), test=TEST[:2], checkpoints=given)
    settings = json.loads((tmp_path / "again/answer_only/results.json").read_text())["settings"]
    assert settings["learning_rate"] == rate


@pytest.mark.slow
def test_the_whole_job_gets_one_forecast(tmp_path, capsys):
    run(tmp_path)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Expected time")]
    assert "whole comparison" in line and "to train 3 models" in line and "to score" in line


def test_the_fastest_lookup_that_changes_no_token_is_chosen():
    def answer(rows, prompt_lookup_num_tokens=None, **_):
        seconds, token = {None: (4, 1), 0: (4, 1), 2: (3, 1), 5: (2, 1), 10: (1, 0)}[prompt_lookup_num_tokens]
        return [Prediction("", "", [token], [], 0, False, seconds)]

    assert fastest_lookup(answer, TEST) == {"prompt_lookup_num_tokens": 5}


@pytest.mark.slow
def test_a_model_is_timed_with_its_fastest_lookup(done, tmp_path, monkeypatch):
    def slow_without_drafts(engine, rows, *args, **options):
        seconds = 0.5 if options.get("prompt_lookup_num_tokens") == 5 else 2
        return [replace(found, seconds=seconds) for found in plain(engine, rows, *args, **options)]

    plain = TorchEngine.predict
    monkeypatch.setattr(TorchEngine, "predict", slow_without_drafts)
    chain = run(tmp_path, checkpoints={kind: done / kind for kind in KINDS})["models"]["chain"]
    assert (chain["timed_with"], chain["latency"]["median"]) == ({"prompt_lookup_num_tokens": 5}, 0.5)


@pytest.mark.slow
def test_overwriting_trains_all_three_again(done, tmp_path):
    shutil.copytree(done, tmp_path, dirs_exist_ok=True)
    run(tmp_path, args={"max_steps": 1, "overwrite_output_dir": True})
    assert set(weights(tmp_path).values()).isdisjoint(weights(done).values())


@pytest.mark.slow
def test_the_users_own_fine_tunes_are_scored_as_they_answer(done, tmp_path):
    rows = [{"prompt": "4", "completion": "6"}, {"prompt": "5", "completion": "2"}]
    replies = {"chain": {"4": " 3 + 3\n#### 6", "5": " 1 + 1\n#### 2"}, "answer_only": {"4": " 6", "5": " 1"}}
    for kind, taught in replies.items():
        fine_tuned(taught).save_pretrained(tmp_path / kind), tokenizer().save_pretrained(tmp_path / kind)
    given = {"latent": done / "latent"} | {kind: tmp_path / kind for kind in replies}
    report = run(tmp_path / "report", None, None, rows, checkpoints=given)
    assert [report["models"][kind]["accuracy"] for kind in replies] == [1, 0.5]
    assert any("equal training" in note for note in report["notes"])
    assert not (tmp_path / "report/latent").exists()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["chain", "latent"])
def test_one_of_our_checkpoints_can_be_the_base(start, done, tmp_path):
    report = run(tmp_path, done / start, test=TRAIN[:3] + TEST, args={"max_steps": 1})
    configs = [LatentForCausalLM.from_pretrained(tmp_path / kind).config for kind in KINDS]
    assert [(config.num_latent_steps, config.is_readable, config.reasoning) for config in configs] == [
        (68, True, "latent"),
        (0, False, "explicit"),
        (0, False, "latent"),
    ]
    assert report["rows"] == 4 and any("3 of the 7 test rows are also training" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoints": {"chain": "latent"}}, "own written chain is no baseline"),
        ({"checkpoints": {"latent": "chain"}}, "of the chain-only kind"),
        ({"checkpoints": {"answer_only": "chain"}}, "of the chain-only kind"),
        ({"checkpoints": {"cot": "chain"}}, "may have only"),
        ({"checkpoints": {"chain": "missing"}}, "no folder"),
        ({"train": [row | {"steps": []} for row in TRAIN]}, "no training row has steps"),
        ({"model": None}, "needs a base model"),
        ({"margin": 3}, "0.03 for 3 points"),
        ({"test": TEST[:1]}, "two different questions"),
        ({"test": TEST[:1] * 9}, "two different questions"),
        ({"test": TRAIN, "train": Dataset.from_list(TRAIN).to_iterable_dataset()}, "8 rows are also training rows"),
        ({"test": [*TEST, TEST[0] | {"prompt": "4 + " * 900}]}, "test row 5 cannot be answered"),
        ({"scorer": lambda answer, reference: float("no number")}, "no number"),
        ({"model_options": {"num_latent_steps": 0}}, "makes the baselines itself"),
        ({"args": {"push_to_hub": True}}, "three models to one repo"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_any_training(options, message, done, tmp_path, monkeypatch):
    monkeypatch.chdir(done)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        run(tmp_path / "out", **options)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_the_page_shows_users_text_as_text_and_puts_a_slower_model_further_right(done):
    report = json.loads((done / "comparison.json").read_text())
    for seconds, model in zip((0.1, 1.0, 0.01), report["models"].values(), strict=True):
        model |= {"checkpoint": "<script>x", "latency": {"median": seconds, "p95": 2 * seconds}}
    page = render_comparison({name: value for name, value in report.items() if name != "dial"})
    latent, chain, answer = (float(part.split('"')[0]) for part in page.split('<circle cx="')[1:])
    assert "<script" not in page and "&lt;script&gt;x" in page
    assert chain - latent == pytest.approx(latent - answer, abs=0.2) and chain > latent


@pytest.mark.parametrize(
    "make",
    [
        lambda: latent_model(),
        lambda: latent_model(num_latent_steps=0),
        lambda: latent_model(latent_iterations=2),
        lambda: with_random_halting(halt_threshold=0.5),
        lambda: with_random_halting(halt_threshold=0.5, min_confidence=0.5, reasoning="auto"),
    ],
    ids=["sequential", "no latents", "parallel", "halting", "auto"],
)
def test_the_reported_passes_are_the_backbones_calls(make):
    model, calls = make(), []
    model.backbone.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    for question in QUESTIONS:
        calls.clear()
        (prediction,) = predict(model, [question], max_new_tokens=3)
        assert count_passes(model.config, prediction) == len(calls)


@pytest.mark.slow
def test_the_command_recommends_no_reasoning_where_none_is_needed(tmp_path, capsys):
    torch.manual_seed(0)
    backbone(initializer_range=0.05).save_pretrained(tmp_path / "base"), tokenizer().save_pretrained(tmp_path / "base")
    for split, size in (("train", 2000), ("test", 300)):
        firsts = [(row["prompt"], row["prompt"][0]) for row in generate_rows("chain", split, size)]
        rows = [{"question": text, "steps": [f"{first} = {first}"] * 2, "answer": first} for text, first in firsts]
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))
    flags = f"--model_name_or_path {tmp_path}/base --dataset_name {tmp_path}/train.json --use_cpu --timed_rows 10"
    flags += (
        f" --test_dataset_name {tmp_path}/test.json --output_dir {tmp_path}/out --max_steps 150 --learning_rate 5e-3"
    )
    assert main(["compare", *flags.split(), "--per_device_train_batch_size", "16"]) == 0
    report = json.loads((tmp_path / "out/comparison.json").read_text())
    assert report["recommendation"] == "answer_only" and report["models"]["answer_only"]["accuracy"] > 0.98
    assert capsys.readouterr().out.splitlines()[-1].startswith("Use the answer-only model")


@pytest.mark.slow
def test_readable_latents_get_a_curve_that_holds_the_models_own_point(done, tmp_path):
    baselines, args = {kind: done / kind for kind in KINDS[1:]}, {"chunk_threshold": 0.05, "max_steps": 30}
    report = run(tmp_path, args=args, checkpoints=baselines)
    points, page = report["dial"]["points"], (tmp_path / "comparison.html").read_text()
    assert [point["chunk_threshold"] for point in points] == [0.05, 0.5, 0.7, 0.8, 0.9, 0.97, 1]
    assert points[0]["latency"] == report["models"]["latent"]["latency"] and list(report["models"]) == list(KINDS)
    assert points[0]["tokens_per_latent"] > points[-1]["tokens_per_latent"] == 1
    assert page.count("<title>chunk_threshold") == 7 and "<polyline" in page and "keep the latent model" in page
