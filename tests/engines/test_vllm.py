"""vLLM's own scheduler and runner: on a CPU through `vllm_on_cpu/`, or as they are where there is a GPU."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch

from hf_latent import LatentForCausalLM
from hf_latent.cli import main
from hf_latent.evaluation import predict

from ..helpers import QUESTIONS, assert_close, free_port, listening, logits_of, tokenizer, trainer_for
from ..test_public_names import VLLM_NAMES
from .models import CHATS, ROWS, VLLM_PYTHON, engine_backbone, halting_model

pytestmark = pytest.mark.engines
HERE = Path(__file__).parent
PYTHON, ENVIRONMENT = sys.executable, {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
OPTIONS = {"dtype": "float32", "max_num_seqs": 8, "block_size": 32, "kv_cache_memory_bytes": 2**22}
ON_CPU = {"custom_ops": ["none"], "mode": 0}
if not torch.cuda.is_available():
    PYTHON, ENVIRONMENT = VLLM_PYTHON, {"PYTHONPATH": str(HERE / "vllm_on_cpu")}
    OPTIONS |= {"enforce_eager": True, "compilation_config": ON_CPU}
    OPTIONS |= {"kernel_config": {"enable_jit_warmup": False}}
FLAGS = [f"--{name}={json.dumps(value, separators=',:').strip(chr(34))}" for name, value in OPTIONS.items()]
FLAGS = [flag.removesuffix("=true") for flag in FLAGS]
# Two whole blocks of the cache, and one that the latents complete.
LONG = ["3 + " * 46 + "1 ?", "3 + " * 46 + "5 ?"]


def export(checkpoint, folder, *flags):
    assert main(["export", str(checkpoint), str(folder), "--form", "vllm", *flags]) == 0
    return folder


def drive(folder, rounds, expect_failure=False, **options):
    job, result = folder.with_name("job.json"), folder.with_name("result.json")
    job.write_text(json.dumps({"options": {"model": str(folder), **OPTIONS, **options}, "rounds": rounds}))
    environment = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [PYTHON, HERE / "vllm_driver.py", job, result]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert bool(done.returncode) == expect_failure, (done.stdout + done.stderr)[-5000:]
    return done.stderr if expect_failure else json.loads(result.read_text())


def ids(model, questions):
    chats = [[{"role": "user", "content": question}] for question in questions]
    return model.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def assert_as_generate(model, found):
    for output in found["outputs"]:
        expected = model.generate(torch.tensor([output["prompt"]]), return_dict_in_generate=True, output_logits=True)
        assert output["tokens"] == expected.sequences[0, len(output["prompt"]) :].tolist()
        assert_close(torch.tensor(output["logprobs"]), logits_of(expected)[0].log_softmax(-1).amax(-1), 2e-3)
        confidence, *flags = output["assessment"]
        assert confidence == pytest.approx(float(expected.confidence), rel=0.01, abs=1e-30)
        unsure = None if expected.unsure is None else bool(expected.unsure)
        assert flags == [unsure, bool(expected.unfamiliar), *expected.unfamiliar_reasons]
    assert found["outputs"] and found["kept"] == 0


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "mistral", "gpt_neox"])
def test_a_family_gives_the_tokens_and_logprobs_of_generate_and_zeroed_latents_do_not(name, tmp_path):
    (model := halting_model(name)).save_pretrained(tmp_path / "model")
    asked = {"prompts": ids(model, QUESTIONS), "params": {"logprobs": 0}}
    found = drive(
        export(tmp_path / "model", tmp_path / "vllm"), {"own": asked, "zeroed": asked | {"zero_latents": True}}
    )
    assert_as_generate(model, found["own"])
    assert len({prediction.latents for prediction in predict(model, QUESTIONS)}) > 1
    with pytest.raises(AssertionError):
        assert_as_generate(model, found["zeroed"])


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def llama(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (model := halting_model("llama")).save_pretrained(folder / "model")
    prompts, scored = ids(model, QUESTIONS), {"params": {"logprobs": 0}}
    rounds = {
        "batch": {"prompts": prompts, **scored},
        "zeroed": {"prompts": prompts[:1], "zero_latents": True, **scored},
        "chunked": {"prompts": ids(model, LONG[:1]), **scored},
        "cached": {"prompts": ids(model, LONG), **scored},
        "preempted": {"prompts": prompts + ids(model, LONG[:1]), "preempt_at": [3, 6, 9, 14, 19], **scored},
        "aborted": {"prompts": prompts, "preempt_at": [3], "abort": True},
        "one token": {"prompts": prompts, "params": {"max_tokens": 1}},
        "hot": {"prompts": prompts[:1], "params": {"temperature": 2, "seed": 0}},
        "choice": {"prompts": prompts[:1], "choice": ["ab", "cd"]},
        "placeholder": {"prompts": [[5, model.config.vocab_size]]},
        "too long": {"prompts": [[5] * 122]},
        "prompt_logprobs": {"prompts": prompts[:1], "params": {"prompt_logprobs": 1}},
        "min_tokens": {"prompts": prompts[:1], "params": {"min_tokens": 2}},
        "beams": {"prompts": prompts[:1], "beams": 2},
    }
    options = {"async_scheduling": request.param, "max_num_batched_tokens": 48, "enable_prefix_caching": True}
    return model, drive(export(folder / "model", folder / "vllm"), rounds, **options)


@pytest.mark.parametrize("case", ["batch", "chunked", "cached", "preempted"])
def test_batching_chunks_a_cached_prefix_and_preemption_change_no_answer(llama, case):
    model, found = llama
    assert_as_generate(model, found[case])
    assert [output["cached"] for output in found["cached"]["outputs"]] == [64, 64]
    assert found["preempted"]["preempted"] > 10
    with pytest.raises(AssertionError):
        assert_as_generate(model, found["zeroed"])


def test_a_request_that_is_aborted_while_preempted_is_freed(llama):
    assert (llama[1]["aborted"]["preempted"], llama[1]["aborted"]["kept"]) == (4, 0)


def test_placeholders_are_neither_counted_nor_sampled_nor_in_the_way_of_a_grammar(llama):
    found = llama[1]
    firsts = [(output["tokens"][:1], "length") for output in found["batch"]["outputs"]]
    assert [(output["tokens"], output["end"]) for output in found["one token"]["outputs"]] == firsts
    (hot,), (chosen,) = found["hot"]["outputs"], found["choice"]["outputs"]
    assert hot["tokens"] != found["batch"]["outputs"][0]["tokens"] and found["hot"]["placeholders_are_masked"]
    assert chosen["text"] in ("ab", "cd")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("placeholder", "stand for latents"),
        ("too long", "shorten the prompt"),
        ("prompt_logprobs", "prompt_logprobs cannot be used"),
        ("min_tokens", "min_tokens cannot be used"),
        ("beams", "beam search"),
    ],
)
def test_a_request_that_would_be_wrong_is_refused(llama, case, message):
    assert message in llama[1][case]["refused"]


def test_a_thinking_models_reply_is_its_answer_alone_also_after_a_chain(thinker, tmp_path):
    model = LatentForCausalLM.from_pretrained(thinker)
    asked = {"prompts": ids(model, [row["prompt"] for row in ROWS]), "params": {"max_tokens": 12}}
    rounds = {f"preempted at {step}": asked | {"preempt_at": [step, step + 4]} for step in (3, 5, 6, 7, 8, 12)}
    found = drive(export(thinker, tmp_path / "vllm"), rounds | {"plain": asked})
    for result in found.values():
        assert [(output["text"], output["end"]) for output in result["outputs"]] == [
            (row["completion"], "stop") for row in ROWS
        ]
        assert result["kept"] == 0


def test_vllm_serve_answers_the_official_client(talker, tmp_path):
    port, folder = free_port(), export(talker, tmp_path / "vllm")
    command = [PYTHON, Path(PYTHON).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", port, *FLAGS]
    rows = [*ROWS, {"prompt": "hi", "completion": CHATS[0]["messages"][1]["content"]}]
    with listening(command, port, tmp_path / "serve.log", ENVIRONMENT, seconds=600) as url:
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

        def ask(row, **options):
            messages = [{"role": "user", "content": row["prompt"]}]
            return client.chat.completions.create(model=str(folder), messages=messages, **options)

        for row in rows:
            whole, chunks = ask(row), list(ask(row, stream=True))
            streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert whole.choices[0].message.content == streamed == row["completion"]
            assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
            assert 0.5 < whole.choices[0].confidence == pytest.approx(chunks[-1].choices[0].confidence)
            assert whole.choices[0].unfamiliar is chunks[-1].choices[0].unfamiliar is False
        asked = {"model": str(folder), "prompt": ids(LatentForCausalLM.from_pretrained(talker), ["hi", "6 " * 30])}
        last = {chunk.choices[0].index: chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)}
        for choices in (client.completions.create(**asked).choices, [last[0], last[1]]):
            assert [choice.unfamiliar for choice in choices] == [False, True]
        for row in ROWS:
            cut, stopped = ask(row, max_tokens=2), ask(row, stop=row["completion"][2]).choices[0]
            assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
            assert (stopped.message.content.strip(), stopped.finish_reason) == (row["completion"][0], "stop")
        with pytest.raises(openai.BadRequestError, match="logprobs cannot be used"):
            ask(ROWS[0], logprobs=True)


@pytest.mark.parametrize("kind", ["teacher_forced", "readable"])
def test_under_a_gpus_defaults_a_chat_model_starts_answers_and_keeps_no_request(kind, tmp_path):
    """Warm-up, async scheduling and bf16. The turn marker has a low id, so warm-up's prompts look like broken chats."""
    words = copy.deepcopy(tokenizer())
    words.chat_template = (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    model = LatentForCausalLM.from_backbone(
        engine_backbone("llama", initializer_range=0.05), words, prompt_format="chat"
    )
    trainer = trainer_for(model, tmp_path / "model", ROWS, max_steps=200, learning_rate=4e-3, latent_training=kind)
    trainer.train(), trainer.save_model()
    asked = {"prompts": ids(model, [row["prompt"] for row in ROWS]), "params": {"max_tokens": 12}}
    defaults = {"dtype": "auto", "async_scheduling": True, "enforce_eager": False, "max_num_seqs": 2}
    defaults |= {"kernel_config": {}} | ({} if torch.cuda.is_available() else {"compilation_config": ON_CPU})
    rounds = {"plain": asked, "preempted": asked | {"preempt_at": [3, 6]}}
    for result in drive(export(tmp_path / "model", tmp_path / "vllm"), rounds, **defaults).values():
        assert [output["text"].strip() for output in result["outputs"]] == [row["completion"] for row in ROWS]
        assert (result["kept"], result["dtype"], result["is_async"]) == (0, "torch.bfloat16", True)


def test_a_setting_of_the_server_that_would_be_wrong_is_refused(tmp_path):
    halting_model("llama").save_pretrained(tmp_path / "model")
    folder = export(tmp_path / "model", tmp_path / "vllm")
    assert "cannot be served with --enable-prompt-embeds" in drive(folder, {}, True, enable_prompt_embeds=True)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_without_the_plugin_vllm_refuses_an_export_and_does_not_run_it_as_a_plain_model(name, tmp_path, monkeypatch):
    halting_model(name).save_pretrained(tmp_path / "model")
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert "needs_the_hf_latent_plugin" in drive(export(tmp_path / "model", tmp_path / "vllm"), {}, True)


def test_the_serving_benchmark_times_the_plugin(tmp_path):
    options = ["--model=toy", "--data=generated", "--concurrency=2", "--rounds=1", "--system_tokens=8"]
    command = [PYTHON, HERE.parents[1] / "benchmarks/serve.py", *options, "--output", tmp_path / "serve.json"]
    command += ["--only", "latents, vLLM", f"--vllm_flags={' '.join(FLAGS)}"]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    results = json.loads((tmp_path / "serve.json").read_text())["results"]["latents, vLLM"]
    assert results["no system prompt, 2 at once"]["answers_per_second"] > 0


def test_the_private_names_that_we_use_still_exist():
    command = [PYTHON, "-c", "import importlib.util; print(importlib.util.find_spec('vllm').origin)"]
    folder = Path(subprocess.check_output(command, text=True).strip()).parent
    for file, names in VLLM_NAMES.items():
        assert set(names.split()) <= set(re.findall(r"\w+", (folder / file).read_text()))
