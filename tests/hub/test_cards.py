import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from hf_latent.evaluation import predict
from hf_latent.hub.cards import describe_model, render_card

from ..helpers import latent_model, trainer_for, uneven_rows
from .stand_in import card_errors


def test_the_card_has_valid_metadata_the_measured_results_and_a_snippet_that_runs(tmp_path, monkeypatch, capsys):
    trainer = trainer_for(
        latent_model(), tmp_path / "my_run", eval_rows=uneven_rows(), max_new_tokens=4, pmps_weight=0.25
    )
    trainer.train()
    metrics = trainer.evaluate()
    trainer.save_model()
    card = ModelCard.load(tmp_path / "my_run/README.md")
    assert (card.data.pipeline_tag, card.data.eval_results[0].metric_value) == (
        "text-generation",
        metrics["eval_accuracy"],
    )
    assert f"| eval_loss | {metrics['eval_loss']:.4g} |" in card.text and "| pmps_weight | 0.25 |" in card.text
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip() == predict(trainer.model, ["3 + 5 ?"])[0].answer


def test_results_of_earlier_weights_are_not_reported():
    trainer = trainer_for(
        latent_model(),
        eval_rows=uneven_rows(),
        eval_strategy="steps",
        eval_steps=2,
        max_steps=3,
        eval_generation_rows=0,
    )
    trainer.train()
    trainer.state.log_history = [entry for entry in trainer.state.log_history if entry["step"] < 3]
    assert any("eval_loss" in entry for entry in trainer.state.log_history) and trainer.describe_run()["metrics"] == {}


def test_a_card_is_refreshed_until_someone_edits_it(tmp_path):
    trainer, card = trainer_for(latent_model(), tmp_path), tmp_path / "README.md"
    trainer.save_model()
    trainer.train()
    trainer.save_model()
    assert "| updates | 2 |" in card.read_text()
    card.write_text(edited := card.read_text().replace("## Limits", "## My limits"))
    trainer.save_model()
    trainer.model.save_pretrained(tmp_path)
    assert card.read_text() == edited


def test_users_text_stays_text():
    hostile = "<script>x</script> | [a](b) ```\n# {{ 7 * 7 }} \x1b[2J"
    run = trainer_for(latent_model(cue=hostile)).describe_run()
    card = ModelCard(render_card(run | {"name": hostile, "data": {"name": hostile}}))
    prose, snippets = re.subn(r"```python\n.*?```", "", card.text, flags=re.DOTALL)
    assert snippets == 1 and not re.search(r"<script|\[a\]|```|\x1b|\n# \{", prose)
    assert {line.count("|") for line in prose.splitlines() if line.startswith("|")} == {3}


@pytest.mark.parametrize(
    ("held_out", "kind"),
    [
        (None, "held-out-rows"),
        ("openai/gsm8k test[:10%]", "openai/gsm8k"),
        ("task:chain validation", "task-chain"),
        ("prüf.csv", "pr-f.csv"),
    ],
)
def test_a_results_data_set_is_written_as_the_hub_demands(held_out, kind):
    run = describe_model(latent_model(), "model") | {"metrics": {"eval_accuracy": 0.5}, "data": {"held_out": held_out}}
    assert ModelCard(render_card(run)).data.eval_results[0].dataset_type == kind


@pytest.mark.parametrize(
    "folder", sorted((Path(__file__).parents[2] / "model_cards").iterdir()), ids=lambda path: path.name
)
def test_a_committed_card_is_what_its_results_give_and_the_hub_would_accept_it(folder):
    card = (folder / "README.md").read_text()
    assert card == render_card(json.loads((folder / "results.json").read_text())) and not card_errors(card)
