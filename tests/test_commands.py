"""Every shell command of the README, the manual and the verbs' help runs, with tiny stand-ins for what it names."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from itertools import filterfalse
from pathlib import Path

import pytest
import torch

from hf_latent.cli import main
from hf_latent.cli.parser import read_recipe
from hf_latent.data import tasks
from hf_latent.evaluation.calibration import thresholds
from hf_latent_command import VERBS

from .engines.models import LLAMA_CPP
from .helpers import backbone, free_port, listening, serving, tokenizer, trainer_for
from .hub.test_export import Codi
from .readable.models import new_model
from .test_docs import PAGES, ROOT
from .tracing.stand_in import Endpoint

# `vllm serve` is started by tests/engines/test_vllm.py, with the flags that a CPU needs.
NEEDS_AN_ENGINE = re.compile(r"gguf|\bsmall\b|^vllm ")
ROWS = tasks.generate_rows("chain3", size=4)


def commands():
    texts = [text for page in PAGES for text in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    texts += [text for page in PAGES for text in re.findall(r"(?:\| |\n)`(hf-latent export .*?)`", page.read_text())]
    for verb in VERBS:
        texts += re.findall(
            r"^ *((?:hf-latent|accelerate) .*)",
            import_module(f"hf_latent.cli.{verb}".replace("-", "_")).__doc__,
            re.MULTILINE,
        )
    lines = [line for text in texts for line in text.replace("\\\n", " ").splitlines()]
    return sorted({shlex.join(words) for line in lines if (words := shlex.split(line, comments=True))})


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return
    with path.open("w", newline="") as file:
        cells = [(row["prompt"], "\n".join(row["steps"]), row["completion"]) for row in rows]
        csv.writer(file).writerows([("question", "steps", "answer"), *cells])


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    for name in ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "openai-community/gpt2", "my-cot-model"):
        backbone("gpt2").save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    torch.save(Codi(backbone("gpt2")).state_dict(), folder / "pytorch_model.bin")
    # Its tokenizer spells the README's request for a refund byte by byte.
    trainer = trainer_for(new_model(base={"max_position_embeddings": 256}), folder / "out", ROWS, max_steps=120)
    trainer.train()
    trainer.save_model()
    shutil.copytree(folder / "out", folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(ROOT / "recipes", folder / "recipes")
    for name in ("train.csv", "questions.csv", "train.jsonl", "test.jsonl"):
        write_rows(folder / name, ROWS)
    write_rows(folder / "test.csv", tasks.generate_rows("chain3", "test", 4))
    for name in ("held_out.csv", "held_out.jsonl"):
        write_rows(folder / name, ROWS * 50)
    chat = {"messages": [{"role": "user", "content": "1 ?"}, {"role": "assistant", "content": "2"}]}
    write_rows(folder / "chats.jsonl", [chat])
    gsm8k = [{"question": f"{n} + 1 ?", "answer": "So\nso\n#### 2"} for n in range(40)]
    write_rows(folder / "openai/gsm8k/main/train.jsonl", gsm8k)
    for entry in read_recipe(ROOT / "recipes/eval/codi-sets.yaml")["sets"]:
        row = {entry.get("prompt_column", "question"): "4", entry.get("completion_column", "answer"): 2}
        for split in entry["split"].split("+"):
            write_rows(folder / entry["dataset_name"] / entry.get("dataset_config", "") / f"{split}.jsonl", [row])
    for name in ("fast", "model_cards/arithmetic-pythia", "model_cards/refunds-smollm2"):
        shutil.copytree(folder / "out", folder / name)
    (folder / "questions.txt").write_text("3 + 5 ?\n4 - 1 ?\n")
    recipe = {"model_name_or_path": "tiny", "dataset_name": "train.csv", "max_steps": 1, "use_cpu": True}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    (task,) = re.findall(r"```yaml\n(task: my_task.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.DOTALL)
    (folder / "my_task.yaml").write_text(task)
    return folder


def run_verb(words, monkeypatch):
    if "--max_error_rate" in words or "--familiar" in words:
        # These count a repeated question once.
        write_rows(Path(words[2]), tasks.generate_rows("chain3", size=150))
    monkeypatch.setattr(tasks, "SPLIT_SIZES", dict.fromkeys(tasks.SPLIT_SIZES, 8))
    monkeypatch.setattr(thresholds, "THRESHOLDS", (0.9,))
    monkeypatch.setattr(thresholds, "TIMED_REPEATS", 1)
    if (words[0] == "train" and "out-exits" not in words) or "--from" in words:
        shutil.rmtree("out")
    if "task:arithmetic" in words and words[0] == "eval":
        # The stand-in's tokenizer spells English byte by byte, which would not fit its positions.
        words[words.index("task:arithmetic")] = "task:chain"
    if words[0] == "trace":
        Path(words[2]).unlink(missing_ok=True)
    if words[0] == "train-exits":
        # The stand-ins have few positions, tokens and rows.
        words += ["--max_new_tokens", "4", "--exit_vocab_size", "8", "--max_steps", "1", "--overwrite_output_dir"]
    if words[0] == "grpo":
        words += ["--max_steps", "1", "--per_device_train_batch_size", "8", "--overwrite_output_dir"]
    if "<" in words:
        monkeypatch.setattr(sys, "stdin", io.StringIO(Path(words.pop()).read_text()))
        words.pop()
    with Endpoint(lambda _: {"content": f"So.\nThe answer is: {ROWS[0]['completion']}"}) as endpoint:
        return main([endpoint.url if word.startswith("http://") else word for word in words])


def commands_of(*programs):
    return [command for command in commands() if command.split()[0] in programs]


def assert_answers_the_manuals_request(url, model):
    (request,) = map(shlex.split, commands_of("curl"))
    if not shutil.which("curl"):
        pytest.skip("the server started, but the request needs curl")
    words = [word.replace("http://localhost:8000/v1", url).replace('"small"', f'"{model}"') for word in request]
    assert json.loads(subprocess.run(words, capture_output=True, timeout=60).stdout)["choices"]


@pytest.mark.slow
def test_transformers_server_answers_the_manuals_request(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    server = shlex.split(re.search(r"`(transformers serve .*?)`", (ROOT / "docs/serving.md").read_text())[1])
    assert server[1] == "serve"
    with serving(Path(server[2]), *server[3:], trusts_code=False) as url:
        assert_answers_the_manuals_request(url, server[2])


@pytest.mark.engines
def test_the_manuals_commands_for_llama_cpp_export_score_and_serve(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    Path(".venv").mkdir()
    for name in ("llama.cpp", ".venv/llama.cpp"):
        Path(name).symlink_to(LLAMA_CPP)
    found = [shlex.split(command)[1:] for command in commands_of("hf-latent") if NEEDS_AN_ENGINE.search(command)]
    exports, evals, servers = ([words for words in found if words[0] == verb] for verb in ("export", "eval", "serve"))
    assert exports and evals and servers and len(exports + evals + servers) == len(found)
    for words in exports:
        shutil.rmtree("small", ignore_errors=True)
        assert main(words) == 0
    assert [main(words) for words in evals] == [0] * len(evals)
    for words in servers:
        command = [sys.executable, "-m", "hf_latent", *words, "--port", port := free_port()]
        with listening(command, port, tmp_path / "serve.log") as url:
            assert_answers_the_manuals_request(url, "small")


@pytest.mark.slow
@pytest.mark.parametrize("command", commands_of("make"))
def test_a_make_target_starts_its_program(command):
    """With this environment, and `--help` in place of the work, which other tests do."""
    environment = [f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.installed", "ARGS=--help"]
    done = subprocess.run([*shlex.split(command), *environment], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "usage: " in done.stdout, done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    sorted({*filterfalse(NEEDS_AN_ENGINE.search, commands())} - {*commands_of("make", "transformers", "curl")}),
)
def test_a_command_runs_as_it_is_written(command, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    program, *words = shlex.split(command)
    if program == "hf-latent":
        assert run_verb(words, monkeypatch) == 0
        return
    if program == "accelerate":
        words = ["2" if word == "8" else word for word in words]
        words.insert(1, f"--main_process_port={free_port()}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [program, *words], env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
