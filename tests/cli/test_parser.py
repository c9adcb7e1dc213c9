"""Help, flags and recipe files, before any verb runs."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from hf_latent import LatentTrainingArguments
from hf_latent.cli import main
from hf_latent.cli.parser import Parser
from hf_latent.cli.train import DataOptions, ModelOptions, parse
from hf_latent_command import VERBS


@pytest.mark.parametrize("verb", VERBS)
def test_each_verb_has_help(verb, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([verb, "--help"])
    assert stopped.value.code == 0 and f"usage: hf-latent {verb}" in (text := capsys.readouterr().out)
    assert "default: None" not in text and "--config FILE" in text


def test_the_help_shows_what_each_flag_takes(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = (
        "--max_steps N",
        "--dtype {float32,bfloat16,float16}",
        "--exit_layers N [N ...]",
        "--use_peft  ",
        "(default: 1024)",
    )
    printed = capsys.readouterr().out
    assert [text for text in shown if text not in printed + " ".join(printed.split())] == []


@pytest.mark.parametrize("word", ["--help", "--version", "trian"])
def test_the_command_does_not_import_torch_until_a_verb_needs_it(word):
    script = Path(sys.executable).with_name("hf-latent")
    done = subprocess.run([sys.executable, "-X", "importtime", script, word], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (word == "trian") and "hf_latent_command" in imported
    assert imported.isdisjoint(["torch", "transformers"]) and ("did you mean train?" in done.stderr) == (
        word == "trian"
    )


def test_every_boolean_flag_works_bare_even_before_a_positional():
    parser = Parser("train", None, ModelOptions, DataOptions, LatentTrainingArguments)
    parser.add_argument("positional")
    fields = [field for kind in parser.dataclass_types for field in dataclasses.fields(kind)]
    switches = [field.name for field in fields if field.type in (bool, bool | None)]
    for name in switches:
        assert getattr(parser.parse_args(parser._with_bare_switches([f"--{name}", "rows.csv"])), name) is True
    assert {"use_peft", "drop_last_step", "use_muon", "disable_tqdm"} <= set(switches)


def test_a_recipe_is_typed_like_flags_and_flags_win(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "learning_rate: 1e-4\nmax_steps: 5\nuse_peft: true\nexit_layers: []\n"
        "halt_weight: null\nreport_to: none\ncue: '-> '\npmps_options: {epsilon: 0.1}\n"
    )
    model, _, _, args = parse(["--max_steps", "7", "--config", str(path), "--use_peft", "false"])
    assert (args.learning_rate, args.max_steps, args.halt_weight, args.report_to) == (1e-4, 7, None, [])
    assert (model.use_peft, model.exit_layers, model.cue, json.loads(model.pmps_options)) == (
        False,
        [],
        "-> ",
        {"epsilon": 0.1},
    )
    path.write_text("lerning_rate: 1\n")
    with pytest.raises(ValueError, match="did you mean 'learning_rate'"):
        parse(["--config", str(path)])


def test_a_recipe_cannot_set_what_only_the_command_line_reads(tmp_path):
    (tmp_path / "recipe.yaml").write_text("config: main\n")
    with pytest.raises(ValueError, match="unknown key 'config'"):
        parse(["--config", str(tmp_path / "recipe.yaml")])


@pytest.mark.parametrize("words", ["--dataset_name {0} {1}", "--dataset_name {0} --dataset_name {1}", ""])
def test_several_sources_are_all_trained_on_and_flags_replace_a_recipes(words, tmp_path):
    for name, count in (("a", 1), ("b", 2), ("c", 4)):
        (tmp_path / f"{name}.csv").write_text(
            f"{'ask' if name == 'c' else 'question'},answer\n" + f"{name},1\n" * count
        )
    own = {"dataset_name": str(tmp_path / "c.csv"), "prompt_column": "ask", "split": "train[:3]"}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"dataset_name": [str(tmp_path / "a.csv"), own]}))
    flags = words.format(tmp_path / "a.csv", tmp_path / "b.csv").split()
    data, reading = parse(["--config", str(tmp_path / "recipe.yaml"), *flags])[1:3]
    assert "".join(data.load(reading, 0)[0]["prompt"]) == ("abb" if words else "accc")
    assert data.describe()["name"] == ("a.csv + b.csv" if words else "a.csv + c.csv")
