"""Every recipe parses, and runs two steps with a tiny model and local rows in place of the real ones."""

import json
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from hf_latent.cli import main, train_exits
from hf_latent.cli.parser import read_recipe
from hf_latent.cli.train import build_trainer, parse
from hf_latent.training.arguments import WEIGHTS

from ..helpers import latent_model, unrolled_trainer
from ..readable.models import new_model, readable_trainer

RECIPES = Path(__file__).parents[2] / "recipes"
TRAINING = sorted(path for path in RECIPES.rglob("*.yaml") if path.parent.name not in ("accelerate", "eval", "frozen"))


def name_of(path):
    return str(path.relative_to(RECIPES))


@pytest.mark.slow
@pytest.mark.parametrize("path", TRAINING, ids=name_of)
def test_a_training_recipe_runs_two_steps(path, tmp_path):
    rows = [
        {"question": f"{n} + 1 + 1 ?", "cot": f"<<{n}+1={n + 1}>> <<{n + 1}+1={n + 2}>>", "answer": str(n + 2)}
        for n in range(8)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    recipe = read_recipe(path)
    local = {
        "model_name_or_path": "tiny",
        "dataset_name": str(tmp_path / "rows.json"),
        "validation_size": 2,
        "output_dir": str(tmp_path / "out"),
    }
    local |= dict.fromkeys(("dataset_config", "dataset_train_split", "dataset_test_split", "exit_layers"))
    local |= dict.fromkeys(("eval_dataset_name", "tf32"))
    if path.stem == "arithmetic-exits":
        local["model_name_or_path"] = str(tmp_path / "start")
        (start := readable_trainer(new_model(), tmp_path / "start", max_steps=1, chunk_threshold=0.9)).train()
        start.save_model()
    local |= {"exit_vocab_size": 8} if "exit_vocab_size" in recipe else {}
    (tmp_path / "recipe.yaml").write_text(
        json.dumps(recipe | local | {"max_steps": 2, "max_new_tokens": 2, "use_cpu": True})
    )
    parse(["--config", str(path), "--use_cpu", "--tf32", "false"])
    trainer = build_trainer(["--config", str(tmp_path / "recipe.yaml")])
    assert trainer.train().global_step == 2
    if trainer.model.config.num_latent_steps:
        assert trainer.args.latent_training == recipe.get("latent_training", "readable")
    if path.parent.name == "published":
        assert (
            not trainer.args.use_muon
            and not trainer.args.disable_dropout
            and "distill" not in trainer.objective.weights
        )
        assert "pmps" not in trainer.objective.weights or trainer.args.pmps_target == "shared"
    if path.stem == "teacher-forced":
        assert not any(key.endswith("_weight") for key in recipe)
    elif path.parent.name in ("published", "ablation"):
        assert {
            name.removesuffix("_weight"): recipe[name] for name in WEIGHTS if recipe.get(name)
        } == trainer.objective.weights


@pytest.mark.parametrize("path", sorted(RECIPES.glob("frozen/*.yaml")), ids=name_of)
def test_a_recipe_for_a_frozen_model_runs_two_steps(path, tmp_path):
    local = {"model_name_or_path": "tiny", "dataset_name": "task:chain", "dataset_config": None, "exit_layers": [0]}
    local |= {"dataset_train_split": "train[:8]", "exit_vocab_size": 8, "max_new_tokens": 2, "max_steps": 2}
    (tmp_path / "recipe.yaml").write_text(json.dumps(read_recipe(path) | local | {"output_dir": str(tmp_path)}))
    assert train_exits.build_trainer(["--config", str(tmp_path / "recipe.yaml")]).train().global_step == 2


def test_the_ablations_full_arm_has_the_defaults_of_unrolled_training():
    recipe, trainer = read_recipe(RECIPES / "ablation/everything.yaml"), unrolled_trainer(latent_model())
    args, config = trainer.args, trainer.model.config
    defaults = {f"{term}_weight": weight for term, weight in trainer.objective.weights.items()}
    assert defaults.keys() == {name for name in WEIGHTS if recipe.get(name)}
    defaults |= {
        name: getattr(args, name)
        for name in ("position_bias_start", "position_bias_ratio", "step_decay", "pmps_target")
    }
    assert defaults.items() <= recipe.items() and recipe["pmps_options"].items() <= config.pmps_options.items()


@pytest.mark.parametrize("path", sorted(RECIPES.glob("eval/*.yaml")), ids=name_of)
def test_an_eval_recipe_scores_local_rows_with_its_columns(path, tmp_path):
    sets = read_recipe(path)["sets"]
    for entry in sets:
        row = {entry.get("prompt_column", "question"): "4", entry.get("completion_column", "answer"): 2}
        row |= {entry["steps_column"]: "so"} if "steps_column" in entry else {}
        entry["dataset_name"] = str(tmp_path / entry["name"])
        for split in entry["split"].split("+"):
            (folder := Path(entry["dataset_name"], entry.get("dataset_config", ""))).mkdir(parents=True, exist_ok=True)
            (folder / f"{split}.jsonl").write_text(json.dumps(row))
    (tmp_path / "sets.yaml").write_text(json.dumps({"sets": sets}))
    latent_model().save_pretrained(tmp_path / "model")
    assert (
        main(
            [
                "eval",
                str(tmp_path / "model"),
                "--config",
                str(tmp_path / "sets.yaml"),
                "--max_new_tokens",
                "2",
                "--output_dir",
                str(tmp_path),
            ]
        )
        == 0
    )
    results = json.loads((tmp_path / "results.json").read_text())["sets"]
    assert {name: modes["latent"]["rows"] for name, modes in results.items()} == {
        entry["name"]: len(entry["split"].split("+")) for entry in sets
    }


@pytest.mark.parametrize("path", sorted(RECIPES.glob("accelerate/*.yaml")), ids=name_of)
def test_accelerate_reads_a_launch_config(path):
    config = load_config_from_file(str(path))
    assert config.distributed_type == ("FSDP" if "fsdp" in path.name else "MULTI_GPU")
    assert (config.num_machines > 1) == ("multi-node" in path.name)
