"""Readable latents on llama.cpp and vLLM: the thoughts and tokens of `generate`, and the same through the servers."""

import importlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import openai
import pytest
import torch

from hf_latent import LatentForCausalLM
from hf_latent.data import mix_examples
from hf_latent.evaluation import predict
from hf_latent.evaluation.timing import predict_in_turns

from ..data.test_chat_formats import TEMPLATES, chat_model
from ..helpers import (
    QUESTIONS,
    assert_close,
    doubts,
    encode,
    free_port,
    listening,
    logits_of,
    tokenizer,
    with_split_flags,
)
from ..readable.models import ROWS, learnt, listed, random_model
from . import test_llama_cpp, test_server, test_vllm
from .models import CHATS, LLAMA_CPP, engine_backbone

pytestmark = pytest.mark.engines


def untrained(family, folder):
    model = random_model(model=LatentForCausalLM.from_backbone(engine_backbone(family), tokenizer()))
    with_split_flags(model).save_pretrained(folder / "model")
    return model


def outcome(predictions):
    return [
        (found.token_ids, found.thoughts, found.thought_tokens, found.cut_off, *doubts(found)) for found in predictions
    ]


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gemma2"])
def test_llama_cpp_in_f32_gives_the_thoughts_latents_and_logits_of_generate(family, tmp_path):
    model = untrained(family, tmp_path)
    engine, lengths = test_llama_cpp.opened(tmp_path / "model", tmp_path / "gguf", reuses_prefix=True), set()
    for question in QUESTIONS:
        expected = model.generate(**encode(model, [question]), return_dict_in_generate=True, output_logits=True)
        reply, tokens, logits = test_llama_cpp.written(engine, question)
        assert [reply.chain.chunks] == listed(expected.thought_ids)
        assert tokens == expected.sequences[0, len(reply.prompt) :].tolist()
        assert_close(torch.stack(reply.latents), expected.latents[0])
        assert_close(logits, logits_of(expected)[0], 0.01)
        lengths |= set(map(len, reply.chain.chunks))
    assert len(lengths) > 1
    answerers = engine.predict, partial(predict, model)
    for options in ({"chunk_threshold": 1}, {"num_latent_steps": 0}, {"reasoning": "explicit"}):
        found, expected = (answer(QUESTIONS, 1, max_new_tokens=2, **options) for answer in answerers)
        assert outcome(found) == outcome(expected)
    near_the_limit = ["3 " * size for size in (118, 122, 125)]
    assert outcome(engine.predict(near_the_limit)) == outcome(predict(model, near_the_limit))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A thinking model that knows `ROWS` and `CHATS` by heart."""
    words = chat_model(TEMPLATES["the model opens"])[0].tokenizer
    backbone = engine_backbone("llama", initializer_range=0.05, vocab_size=len(words), max_position_embeddings=256)
    model = LatentForCausalLM.from_backbone(backbone, words, prompt_format="chat")
    return learnt(
        model, tmp_path_factory.mktemp("reader"), mix_examples(ROWS, CHATS), max_steps=300, learning_rate=3e-3
    )


def test_a_quantized_export_keeps_the_thoughts(reader, tmp_path):
    found = test_llama_cpp.opened(reader, tmp_path / "gguf", "q8_0").predict(ROWS)
    assert ["".join(one.thoughts) for one in found] == ["\n".join(row["steps"]) for row in ROWS]


def assert_serves_thoughts(client, name, checkpoint):
    def ask(question, **options):
        """Content, reasoning and reason, which must be the same streamed and not."""
        options |= {"model": name, "messages": [{"role": "user", "content": question}]}
        (choice,) = client.chat.completions.create(**options).choices
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
        texts = [getattr(choice.message, key, "") for key in ("content", "reasoning_content")]
        for key, text in zip(("content", "reasoning_content"), texts, strict=True):
            assert "".join(getattr(chunk.delta, key, "") or "" for chunk in chunks) == text
        assert chunks[-1].finish_reason == choice.finish_reason
        return *texts, choice.finish_reason

    for row in ROWS[1:]:
        assert ask(row["prompt"]) == (row["completion"], "\n".join(row["steps"]), "stop")
    assert ask("hi") == ("a b é", "", "stop")
    question, chain = ROWS[1]["prompt"], "\n".join(ROWS[1]["steps"])
    # What limits or steers the answer leaves the thoughts alone.
    assert ask(question, max_tokens=1) == ("1", chain, "length") and ask(question, stop=["\n", " 0"])[:2] == (
        "1 6",
        chain,
    )
    hot = {"temperature": 2, "max_tokens": 1, "extra_body": {"chunk_threshold": 1}}
    first, again, other = (ask(question, seed=seed, **hot) for seed in (1, 1, 2))
    assert first == again and len({first[1], other[1], chain}) == 3
    (expected,) = predict(LatentForCausalLM.from_pretrained(checkpoint), ["6 6"], chunk_threshold=0, max_new_tokens=1)
    assert ask("6 6", max_tokens=1, extra_body={"chunk_threshold": 0})[1] == "".join(expected.thoughts).strip()
    with pytest.raises(openai.BadRequestError, match="chunk_threshold"):
        ask(question, extra_body={"chunk_threshold": 2})


def test_our_server_gives_the_thoughts_as_reasoning_content(reader, tmp_path):
    with test_server.served(reader, tmp_path) as client:
        assert_serves_thoughts(client, "any", reader)


def test_vllm_serve_gives_the_thoughts_as_reasoning_content(reader, tmp_path):
    port, folder, python = free_port(), test_vllm.export(reader, tmp_path / "vllm"), test_vllm.PYTHON
    command = [python, Path(python).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", port]
    with listening([*command, *test_vllm.FLAGS], port, tmp_path / "serve.log", test_vllm.ENVIRONMENT, 600) as url:
        assert_serves_thoughts(openai.OpenAI(base_url=url, api_key="none", max_retries=0), str(folder), reader)


def test_on_vllm_batching_chunks_a_cached_prefix_and_preemption_change_no_thought(tmp_path):
    model, scored = untrained("llama", tmp_path), {"logprobs": 0}
    prompts, long = test_vllm.ids(model, QUESTIONS), test_vllm.ids(model, test_vllm.LONG)
    rounds = {
        "unmerged": {"prompts": long, "params": scored | {"extra_args": {"chunk_threshold": 1}}},
        "batch": {"prompts": prompts + long, "params": scored},
        "preempted": {"prompts": prompts + long[:1], "preempt_at": [3, 6, 9, 14], "params": scored},
        "choice": {"prompts": prompts[:1], "choice": ["ab", "cd"]},
    }
    options = {"max_num_batched_tokens": 48, "enable_prefix_caching": True}
    found = test_vllm.drive(test_vllm.export(tmp_path / "model", tmp_path / "vllm"), rounds, **options)
    for name in ("batch", "preempted"):
        test_vllm.assert_as_generate(model, found[name])
    for name, result in found.items():
        for output in result["outputs"]:
            threshold = 1 if name == "unmerged" else None
            expected = model.generate(
                torch.tensor([output["prompt"]]), chunk_threshold=threshold, return_dict_in_generate=True
            )
            assert [output["thoughts"]] == listed(expected.thought_ids)
            assert output["end"] == "length" or not expected.ran_out
    # One prompt's thoughts may differ, so the cache's blocks are shared only as far as the prompt goes.
    first, again = found["unmerged"]["blocks"]["0"], found["batch"]["blocks"]["4"]
    assert first[:2] == again[:2] and first[2] != again[2]
    assert found["choice"]["outputs"][0]["text"] in ("ab", "cd") and found["preempted"]["preempted"] > 8


def test_the_benchmark_of_tasks_gives_a_model_that_writes_less_a_higher_speed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    folders = {tmp_path / "answer_only": 1, tmp_path / "chain": 60}
    for folder, tokens in folders.items():
        model = LatentForCausalLM.from_backbone(engine_backbone("llama"), tokenizer(), num_latent_steps=0)
        model.generation_config.update(max_new_tokens=tokens, eos_token_id=None)
        with_split_flags(model).save_pretrained(folder)
    tasks = importlib.import_module("tasks")

    def with_a_second_for_each_token(answers, rows):
        timed = predict_in_turns(answers, rows)
        for name, found in timed.items():
            drafted = 1 + bool(getattr(answers[name], "keywords", None))
            timed[name] = [replace(one, seconds=len(one.token_ids) / drafted) for one in found]
        return timed

    lookups = iter([{}, {"prompt_lookup_num_tokens": 2}])
    monkeypatch.setattr(tasks, "predict_in_turns", with_a_second_for_each_token)
    monkeypatch.setattr(tasks, "fastest_lookup", lambda *_: next(lookups))
    times = tasks.time_on_llama_cpp([*folders], ROWS, LLAMA_CPP)
    found = [[model[key] for key in ("seconds", "seconds_without_lookup", "speed")] for model in times.values()]
    assert found == [[1, 1, 30], [30, 60, 1]]
