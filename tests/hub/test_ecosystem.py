"""lm-eval and `transformers serve`, on a checkpoint, in processes that cannot import this package."""

import json
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pytest
from transformers import AutoModel

from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import predict

from ..data.test_chat_formats import TEMPLATES, chat_model
from ..engines.conftest import talker  # noqa: F401
from ..engines.models import ROWS as LEARNT
from ..helpers import generate, latent_model, logits_of, run_outside, scramble, serving, trainer_for

pytestmark = pytest.mark.slow

ROWS = generate_rows("chain", size=12)
LM_EVAL = """
from lm_eval.__main__ import cli_evaluate

sys.argv = ["lm_eval", *sys.argv[1:]]
cli_evaluate()
print("{}")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ecosystem") / "model"
    trainer = trainer_for(latent_model(), folder, ROWS[:6], max_steps=50, per_device_train_batch_size=6)
    trainer.train()
    trainer.save_model()
    return trainer.model, folder


def test_lm_eval_gets_the_accuracy_of_our_eval(trained, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    task = {
        "task": "chain",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "{{completion}}",
        "generation_kwargs": {"until": ["</s>"], "max_gen_toks": 8},
        "filter_list": [{"name": "strip", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "chain.yaml").write_text(json.dumps(task))
    model = [
        "--model",
        "hf",
        "--model_args",
        f"pretrained={trained[1]},trust_remote_code=True",
        "--device",
        "cpu",
        "--batch_size",
        4,
    ]
    run_outside(LM_EVAL, *model, "--tasks", tmp_path / "chain.yaml", "--output_path", tmp_path / "theirs", cwd=tmp_path)
    assert (
        main(["eval", str(trained[1]), str(rows), "--reasoning", "latent", "--output_dir", str(tmp_path / "ours")]) == 0
    )
    theirs = json.loads(next(tmp_path.glob("theirs/*/results_*.json")).read_text())["results"]["chain"][
        "exact_match,strip"
    ]
    ours = json.loads((tmp_path / "ours/results.json").read_text())["sets"][str(rows)]["latent"]["accuracy"]
    assert theirs == ours and 0.5 <= ours < 1


def test_lm_evals_multiple_choice_goes_through_the_latents(trained, tmp_path):
    model, folder = trained
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[:3]))
    task = {"task": "pick", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "prompt"}
    task |= {"doc_to_choice": list("0123456"), "doc_to_target": "{{completion}}", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "pick.yaml").write_text(json.dumps(task))
    flags = f"--model hf_latent --model_args pretrained={folder} --tasks pick.yaml --device cpu --batch_size 4"
    command = [sys.executable, "-m", "hf_latent.lm_eval", *flags.split(), "--log_samples", "--output_path", "theirs"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    samples = next(tmp_path.glob("theirs/*/samples_*.jsonl")).read_text().splitlines()
    digits = model.tokenizer([f" {digit}" for digit in "0123456"], add_special_tokens=False, return_tensors="pt")
    for row, sample in zip(ROWS[:3], map(json.loads, samples), strict=True):
        expected = logits_of(generate(model, row["prompt"], 1))[0, 0].log_softmax(-1)[digits.input_ids[:, 0]]
        assert [float(one[0]) for one in sample["filtered_resps"]] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("flags", [[], ["--continuous-batching"]], ids=["one by one", "batched"])
def test_transformers_serve_answers_with_the_tokens_of_generate(trained, flags):
    model, folder = trained
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(question, stream=False):
        body = {
            "model": str(folder),
            "messages": [{"role": "user", "content": question}],
            "stream": stream,
            "max_tokens": 8,
        }
        request = urllib.request.Request(
            f"{url}/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        text = client.open(request, timeout=60).read().decode()
        if not stream:
            return json.loads(text)["choices"][0]["message"]["content"]
        chunks = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])

    with serving(folder, *flags) as url, ThreadPoolExecutor(6) as pool:
        questions = [row["prompt"] for row in ROWS[:3]]
        replies = [reply.strip() for reply in pool.map(ask, questions * 2, [False] * 3 + [True] * 3)]
        expected = [one.answer for one in predict(model, questions, max_new_tokens=8)]
        assert replies == expected * 2 == [row["completion"] for row in ROWS[:3]] * 2
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            ask(" ".join("3" * 120))
        assert b"latents and cue need" in refusal.value.read()


def test_serve_returns_a_thinking_models_answer_as_content_and_its_fallback_as_reasoning(tmp_path):
    model, _ = chat_model(TEMPLATES["the model opens"])
    rows = [{"prompt": f"{n} + 1 ?", "steps": [f"{n} + 1"] * n, "completion": f"{n + 1}"} for n in (1, 3)]
    options = {"max_steps": 160, "written_chain_interval": 2, "halt_weight": 0}
    (trainer := trainer_for(model, tmp_path / "model", rows, **options)).train()
    scramble(model.halt_head, std=0.1)
    confidences = [one.confidence for one in predict(model, rows, reasoning="auto")]
    model.config.update({"reasoning": "auto", "min_confidence": sum(confidences) / 2})
    trainer.save_model()
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(tmp_path / "model", "--continuous-batching") as url:
        for row, confidence in zip(rows, confidences, strict=True):
            body = {"model": str(tmp_path / "model"), "messages": [{"role": "user", "content": row["prompt"]}]}
            request = urllib.request.Request(
                f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            message = json.load(client.open(request, timeout=60))["choices"][0]["message"]
            chain = "\n".join(row["steps"]) * (confidence == min(confidences))
            assert (message["content"], message.get("reasoning_content", "")) == (row["completion"], chain)


def test_serve_hides_a_chain_that_has_no_think_block_and_never_calls_a_cut_reply_complete(talker, tmp_path):  # noqa: F811
    model = AutoModel.from_pretrained(talker)
    # An answer that is cut short has a confidence of its own, and one of these must fall back.
    model.config.min_confidence = sum(found.confidence for found in predict(model, LEARNT, max_new_tokens=3)) / 2
    model.save_pretrained(talker := tmp_path / "talker")
    expected = predict(model, LEARNT, max_new_tokens=3)
    assert {found.used_chain for found in expected} == {True, False}
    with serving(Path(talker), "--continuous-batching") as url:
        for row, found in zip(LEARNT, expected, strict=True):
            # A new client, since the server closes a connection after its error.
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
            ask = partial(client.completions.create, model=str(talker))
            whole = ask(prompt=row["prompt"], max_tokens=60)
            assert (whole.choices[0].text.strip(), whole.choices[0].finish_reason) == (row["completion"], "stop")
            if found.used_chain:
                with pytest.raises(openai.InternalServerError):
                    ask(prompt=row["prompt"], max_tokens=3)
            else:
                assert ask(prompt=row["prompt"], max_tokens=3).choices[0].finish_reason == "length"
