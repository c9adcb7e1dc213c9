"""Training a checkpoint further does not spoil it in silence, and a run tells early how it is going."""

import json
import shutil
from collections import Counter

import pytest

from hf_latent import LatentForCausalLM, load_examples
from hf_latent.data import as_examples
from hf_latent.data.summary import sample_rows, spread
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import predict

from ..helpers import backbone, latent_model, lora, tokenizer, trainer_for

KNOWN = [
    {"prompt": f"{a} + 1 + 2 ?", "steps": [f"{a} + 1 = {a + 1}", f"{a + 1} + 2 = {a + 3}"], "completion": str(a + 3)}
    for a in range(4)
]


def new_model(**config):
    return LatentForCausalLM.from_backbone(backbone(num_hidden_layers=2, initializer_range=0.05), tokenizer(), **config)


def right(model):
    return sum(found.answer == row["completion"] for found, row in zip(predict(model, KNOWN), KNOWN, strict=True))


@pytest.fixture(scope="module", params=["teacher_forced", "readable", "chain only"])
def learnt(request, tmp_path_factory):
    """A checkpoint that knows `KNOWN` by heart, and the metrics of its first and last update."""
    is_latent, folder = request.param != "chain only", tmp_path_factory.mktemp("learnt")
    model = new_model() if is_latent else new_model(num_latent_steps=0)
    options = {"latent_training": request.param} if is_latent else {}
    trainer = trainer_for(model, folder, KNOWN, max_steps=120, gate_weight=0, learning_rate=5e-3, **options)
    before = trainer.evaluate(KNOWN)
    trainer.train(), trainer.save_model()
    assert right(model) == 4
    return folder, before, trainer.evaluate(KNOWN)


def usual_rate(learnt):
    model = LatentForCausalLM.from_pretrained(learnt[0])
    return 1.5e-3 * (model.get_input_embeddings().weight.std().item() / 0.1 if model.config.is_readable else 1)


def test_the_share_of_right_steps_rises_as_a_model_learns(learnt):
    _, before, after = learnt
    assert before["eval_step_accuracy"] <= 0.5 and after["eval_step_accuracy"] == 1


def test_a_few_more_updates_with_the_defaults_keep_the_answers_and_the_limits(learnt, capsys):
    model = LatentForCausalLM.from_pretrained(learnt[0])
    model.generation_config.max_new_tokens, halting = 77, model.config.halt_threshold
    trainer = trainer_for(model, rows=KNOWN, peft_config=lora(), max_steps=8, learning_rate=None)
    trainer.train()
    assert trainer.args.learning_rate == pytest.approx(usual_rate(learnt) * 8 / 1000) and right(model) == 4
    assert (model.generation_config.max_new_tokens, model.config.halt_threshold) == (77, halting)
    printed = capsys.readouterr().out
    assert "Before this run, the model scores 100.0% on 4 training rows" in printed and "worse" not in printed


@pytest.mark.slow
def test_a_run_that_makes_a_checkpoint_worse_says_so_and_so_does_its_card(learnt, tmp_path, capsys):
    others = [row | {"steps": ["6 6"], "completion": "0"} for row in KNOWN]
    model = LatentForCausalLM.from_pretrained(learnt[0])
    trainer = trainer_for(model, tmp_path, others, eval_rows=KNOWN * 4, max_steps=30, eval_strategy="no")
    trainer.train(), trainer.save_model()
    said = "On 16 held-out rows, this run took the model from 100.0% to 0.0%. It got worse: keep the earlier checkpoint"
    assert said in capsys.readouterr().out and said in (tmp_path / "README.md").read_text()


def test_a_long_run_or_another_kind_of_model_gets_the_usual_rate(learnt):
    def rate(updates, **config):
        model = LatentForCausalLM.from_pretrained(learnt[0], **config)
        return trainer_for(
            model, rows=KNOWN, peft_config=lora(), max_steps=updates, learning_rate=None
        ).args.learning_rate

    assert rate(2000) == pytest.approx(usual_rate(learnt))
    new = trainer_for(new_model(), peft_config=lora(), learning_rate=None, latent_training="teacher_forced")
    assert new.args.learning_rate == 1.5e-3
    has_latents = LatentForCausalLM.from_pretrained(learnt[0]).config.num_latent_steps
    assert rate(8, num_latent_steps=0 if has_latents else 2) == 1.5e-3


@pytest.mark.parametrize("method", ["teacher_forced", "readable"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_rows_without_steps_are_refused_for_trained_latents_unless_that_is_meant(method, is_chat):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} if is_chat else row for row in KNOWN]
    trainer_for(model := new_model(), rows=rows, latent_training=method, eval_generation_rows=0).train()
    layout, halting, rows[0] = model.config.reply_layout(), model.config.halt_threshold, rows[0] | {"steps": []}
    if (method, is_chat) != ("readable", True):
        with pytest.raises(ValueError, match=f"25.0% of the rows have no steps.*latent_training='{method}'"):
            trainer_for(model, rows=rows)
    trainer_for(model, rows=rows, latent_training=method)
    assert (model.config.reply_layout(), model.config.halt_threshold) == (layout, halting)


@pytest.mark.slow
def test_by_default_a_run_holds_a_tenth_of_its_questions_out_and_reports_on_them():
    rows = generate_rows("chain", "test", 150)
    trainer = trainer_for(latent_model(), rows=rows, max_steps=6, max_new_tokens=2)
    held, trained = set(trainer.eval_dataset["prompt"]), set(trainer.train_dataset["prompt"])
    assert (len(held), len(trained), held & trained) == (15, 135, set())
    trainer.train()
    (report,) = [entry for entry in trainer.state.log_history if "eval_step_accuracy" in entry]
    assert (report["step"], report["eval_generated_rows"]) == (5, 15)
    for options in ({"max_held_out_rows": 0}, {"eval_rows": KNOWN}):
        assert len(trainer_for(latent_model(), rows=rows, **options).train_dataset) == 150
    assert trainer_for(latent_model(), rows=rows[:99]).eval_dataset is None


@pytest.mark.parametrize("by_arguments", [True, False])
def test_a_run_that_held_nothing_out_resumes_on_all_its_rows(tmp_path, by_arguments):
    rows, options = generate_rows("chain", "test", 100), {"eval_generation_rows": 0, "max_steps": 3}
    whole = trainer_for(
        latent_model(), tmp_path, rows, max_held_out_rows=0, save_strategy="steps", save_steps=1, **options
    )
    whole.train()
    # As a release wrote it.
    record = json.loads((path := tmp_path / "checkpoint-1/chosen_settings.json").read_text())
    path.write_text(json.dumps({name: value for name, value in record.items() if name != "max_held_out_rows"}))
    options |= {"resume_from_checkpoint": str(path.parent)} if by_arguments else {}
    resumed = trainer_for(latent_model(), rows=rows, **options)
    resumed.train(str(path.parent))
    assert resumed.eval_dataset is None and resumed.model.thinker.start.equal(whole.model.thinker.start)


def test_resuming_from_a_runs_last_update_makes_no_other(tmp_path):
    whole = trainer_for(latent_model(), tmp_path / "whole", save_strategy="steps")
    whole.train()
    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "killed/checkpoint-2")
    resumed = trainer_for(latent_model(), tmp_path / "killed")
    resumed.train(True)
    assert resumed.state.global_step == 2 and resumed.model.thinker.start.equal(whole.model.thinker.start)


@pytest.mark.parametrize("period", [2, 8, 40])
def test_a_sample_does_not_alias_with_rows_that_cycle_and_covers_rows_that_are_sorted(period):
    picked = spread(range(32_000), 4000)
    assert min(Counter(index % period for index in picked).values()) > 0.7 * 4000 / period
    assert len({index % period for index in picked}) == period and [index // 8 for index in picked] == [*range(4000)]


def chains(counts):
    return [{"prompt": f"{index} ?", "steps": ["1"] * count, "completion": "1"} for index, count in enumerate(counts)]


def test_the_latents_fit_the_longest_chain_even_if_no_sample_has_it(monkeypatch):
    monkeypatch.setattr("hf_latent.training.methods.teacher_forcing.method.SAMPLED_ROWS", 10)
    rows = as_examples(chains([1] * 95 + [9]))
    assert max(len(row["steps"]) for row in sample_rows(rows, 10)) == 1
    assert trainer_for(new_model(), rows=rows, latent_training="teacher_forced").model.config.num_latent_steps == 9


def test_a_stream_says_that_only_its_start_was_seen(tmp_path, caplog):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chains([1, 2])))
    trainer_for(new_model(), rows=load_examples(path, streaming=True), latent_training="teacher_forced")
    assert "a stream's first 2 rows need up to 2 latents" in caplog.text
