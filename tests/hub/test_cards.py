import ast
import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from hf_latent import LatentForCausalLM, load_examples
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import predict
from hf_latent.hub.cards import describe_model, render_card

from ..helpers import backbone, latent_model, tokenizer, trainer_for, uneven_rows
from .stand_in import card_errors


def test_the_card_has_valid_metadata_the_measured_results_and_a_snippet_that_runs(tmp_path, monkeypatch, capsys):
    trainer = trainer_for(
        latent_model(),
        tmp_path / "my_run",
        eval_rows=uneven_rows(),
        max_new_tokens=4,
        pmps_weight=0.25,
        example_question="3 + 5 ?",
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


def example_in(trainer):
    code = re.search(r"```python\n(.*?)```", render_card(trainer.describe_run()), re.DOTALL)[1]
    return ast.literal_eval(re.search(r"messages = (.*)\ninputs", code, re.DOTALL)[1])[-1]["content"]


def test_the_example_is_a_placeholder_unless_the_user_gives_one_or_the_task_is_generated():
    assert example_in(trainer_for(latent_model())).startswith("A question like")
    odd = 'a "b" \\ ```\n\u202e é 🙂'
    assert example_in(trainer_for(latent_model(), example_question=odd)) == odd
    generated = example_in(trainer_for(latent_model(), rows=load_examples("task:chain", "train[:200]")))
    assert generated == generate_rows("chain", "test", 1)[0]["prompt"]
    model, rows = latent_model(base={"max_position_embeddings": 2048}), load_examples("task:refunds", "train[:4]")
    request = generate_rows("refunds", "test", 1)[0]["prompt"][-1]["content"]
    assert example_in(trainer_for(model, rows=rows, max_length=2048)) == request


def test_the_shipped_cards_example_is_a_test_question_of_its_task():
    card = (Path(__file__).parents[2] / "model_cards/arithmetic-pythia/README.md").read_text()
    assert f'"content": "{generate_rows("arithmetic", "test", 1)[0]["prompt"]}"' in card


@pytest.mark.parametrize(("link", "expected"), [("https://example.org/L", "https://example.org/L"), ("LICENSE", None)])
def test_a_bases_own_licence_is_carried_over(tmp_path, link, expected):
    backbone().save_pretrained(tmp_path), tokenizer().save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text(f"---\nlicense: other\nlicense_name: research\nlicense_link: {link}\n---\n")
    card = ModelCard(render_card(describe_model(LatentForCausalLM.from_backbone(tmp_path), "mine")))
    assert (card.data.license, card.data.license_name, card.data.license_link) == ("other", "research", expected)
    assert "Its licence: research" in card.text
