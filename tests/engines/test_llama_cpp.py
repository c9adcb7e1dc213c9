import json
import re
import shutil

import pytest
import torch

from hf_latent import LatentForCausalLM
from hf_latent.cli import main
from hf_latent.evaluation import predict, predict_controls
from hf_latent.evaluation.controls import run_controls

from ..helpers import QUESTIONS, assert_close, doubts, encode, latent_model, logits_of, run_outside
from ..test_benchmarks import results_of
from .models import LLAMA_CPP, ROWS, halting_model

pytestmark = pytest.mark.engines


def export(checkpoint, folder, quantize="f32"):
    return main(
        [
            "export",
            str(checkpoint),
            str(folder),
            "--form",
            "gguf",
            "--quantize",
            quantize,
            "--llama_cpp",
            str(LLAMA_CPP),
        ]
    )


def opened(checkpoint, folder, quantize="f32", **options):
    from hf_latent.engines.llamacpp.runner import LlamaCppEngine

    assert export(checkpoint, folder, quantize) == 0
    return LlamaCppEngine(folder, **options)


def written(engine, question, **options):
    reply = engine.plan(engine.tokenizer(question).input_ids, **options)
    tokens, logits = zip(*((token, engine.context.logits()) for token in engine.write(reply)), strict=True)
    return reply, list(tokens), torch.stack(logits)


def outcome(predictions):
    return [
        (found.token_ids, found.answer, found.latents, found.used_chain, found.cut_off, *doubts(found))
        for found in predictions
    ]


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mistral", "gpt2", "gpt_neox", "gemma2"])
def test_f32_gives_the_tokens_and_logits_of_generate_and_zeroed_latents_do_not(name, tmp_path):
    (model := halting_model(name)).save_pretrained(tmp_path / "model")
    engine, counts, gaps = opened(tmp_path / "model", tmp_path / "gguf"), set(), []
    for question in QUESTIONS:
        expected = model.generate(**encode(model, [question]), return_dict_in_generate=True, output_logits=True)
        reply, tokens, logits = written(engine, question)
        assert tokens == expected.sequences[0, len(reply.prompt) :].tolist()
        assert_close(torch.stack(reply.latents), expected.latents[0, : expected.latent_counts[0]], 0.02)
        assert_close(logits, logits_of(expected)[0], 0.01)
        counts.add(len(reply.latents))
        gaps.append((written(engine, question, latent_hook=lambda _, z: 0 * z)[2][0] - logits[0]).abs().max())
    assert len(counts) > 1 and min(gaps) > 0.05


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (model := halting_model("llama")).save_pretrained(folder / "model")
    return model, opened(folder / "model", folder / "gguf", reuses_prefix=True), folder


def test_exporting_and_opening_print_none_of_llama_cpps_warnings(llama, tmp_path, capfd):
    capfd.readouterr()
    opened(llama[2] / "model", tmp_path / "gguf")
    assert not re.findall("pooling_type|overriding", capfd.readouterr().err)


@pytest.mark.parametrize(
    "options",
    [
        {"halt_threshold": None},
        {"num_latent_steps": 0},
        {"reasoning": "explicit"},
        {"reasoning": "mixed"},
        {"reasoning": "auto", "min_confidence": 1e-12},
        {"reasoning": "auto", "min_confidence": 1},
        {"max_new_tokens": 1},
    ],
    ids=str,
)
def test_each_way_of_reasoning_gives_what_pytorch_gives(llama, options):
    model, engine, _ = llama
    questions = [*QUESTIONS, QUESTIONS[-1], "2 - 6 ?"]
    assert outcome(engine.predict(questions, **options)) == outcome(predict(model, questions, 1, **options))


def test_another_questions_latents_are_the_same_control_on_both_engines(llama):
    model, engine, _ = llama
    rows = [{"prompt": question} for question in QUESTIONS]
    found, expected = run_controls(engine.predict, engine.config, rows), predict_controls(model, rows, 1)
    for name in ("no_latents", "fewer_latents", "other_latents"):
        assert outcome(found[name]) == outcome(expected[name]) != outcome(engine.predict(rows))


def test_a_prompt_longer_than_a_batch_is_read_whole_and_an_answer_ends_at_the_position_limit(tmp_path):
    (model := halting_model("llama", max_position_embeddings=540)).save_pretrained(tmp_path / "model")
    engine, options = opened(tmp_path / "model", tmp_path / "gguf"), {"max_new_tokens": 50, "halt_threshold": None}
    (found,), (expected,) = engine.predict(["3 " * 520], **options), predict(model, ["3 " * 520], **options)
    assert outcome([found]) == outcome([expected]) and found.cut_off and len(found.token_ids) < 15
    with pytest.raises(ValueError, match="the context has 540"):
        engine.predict(["3 " * 535])


def test_a_thinking_model_answers_and_falls_back_as_in_pytorch(thinker, tmp_path):
    found = opened(thinker, tmp_path / "gguf").predict(ROWS)
    assert outcome(found) == outcome(predict(LatentForCausalLM.from_pretrained(thinker), ROWS))
    assert {(one.answer, one.used_chain) for one in found} in [
        {(ROWS[0]["completion"], first), (ROWS[1]["completion"], not first)} for first in (True, False)
    ]


def test_a_sliding_window_that_llama_cpp_ignores_becomes_the_limit(tmp_path, caplog):
    halting_model("mistral", sliding_window=40).save_pretrained(tmp_path / "model")
    assert opened(tmp_path / "model", tmp_path / "gguf").length == 40 and "ignores this model's sliding" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: halting_model("llama", hidden_act="relu"), "does not compute this llama model as PyTorch does"),
        (lambda: latent_model("opt", base={"ffn_dim": 32, "word_embed_proj_dim": 32}), "cannot convert this opt model"),
        (lambda: latent_model(latent_iterations=2), "has latent_iterations"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused_and_nothing_is_left(make, message, tmp_path, capsys):
    make().save_pretrained(tmp_path / "model")
    assert export(tmp_path / "model", tmp_path / "gguf") == 1 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_commands_take_a_quantized_export_in_place_of_a_checkpoint(talker, tmp_path, capsys):
    small = tmp_path / "small"
    assert export(talker, small, "q8_0") == 0 and "Ollama" in capsys.readouterr().out
    assert (small / "model.gguf").stat().st_size < 0.4 * 4 * LatentForCausalLM.from_pretrained(
        talker
    ).backbone.num_parameters()
    assert main(["generate", str(small), ROWS[0]["prompt"], "--reasoning", "latent"]) == 0
    assert capsys.readouterr().out.strip() == ROWS[0]["completion"]
    (rows := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    assert main(["eval", talker, str(small), str(rows), "--controls", "--output_dir", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["models"][1]["settings"]["engine"] == "llama.cpp, q8_0" and results["differences"][0]["mean"] == 0
    assert results["models"][1]["sets"][str(rows)]["latent"]["accuracy"] == 1
    for words, message in [
        (["inspect", small, "4"], "needs the checkpoint"),
        (["export", small, tmp_path / "again"], "needs the checkpoint"),
        (["generate", small, "4", "--early_exit", "skip"], "cannot honour early_exit"),
    ]:
        assert main(list(map(str, words))) == 1 and message in capsys.readouterr().err


def test_compare_puts_the_baselines_on_the_engine_of_a_given_export(llama, tmp_path, capsys):
    (rows := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    (test := tmp_path / "test.json").write_text(json.dumps([row | {"prompt": f"2 {row['prompt']}"} for row in ROWS]))
    flags = ["--model_name_or_path", "tiny", "--dataset_name", rows, "--test_dataset_name", test, "--max_steps", 1]
    flags = ["compare", *map(str, [*flags, "--latent_checkpoint", llama[2] / "gguf", "--output_dir", tmp_path / "out"])]
    assert main(flags) == 1 and "--llama_cpp" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert main([*flags, "--llama_cpp", str(LLAMA_CPP)]) == 0
    report = json.loads((tmp_path / "out/comparison.json").read_text())
    assert report["engine"] == "llama.cpp, f32" and report["models"]["chain"]["checkpoint"].endswith("chain-f32")


def test_the_runner_starts_without_the_trainer(llama, tmp_path):
    script = "from hf_latent.cli import main; import hf_latent.cli.serve, hf_latent.engines.llamacpp.server\n"
    script += "print(main(['generate', sys.argv[1], '4']))"
    blocked = ("hf_latent.training", "transformers.trainer", "peft", "datasets")
    assert run_outside(script, llama[2] / "gguf", cwd=tmp_path, blocked=blocked) == 0


@pytest.mark.parametrize("name", ["model.gguf", "latents/model.safetensors"])
def test_a_truncated_file_is_an_error_that_names_it(llama, name, tmp_path, capsys):
    path = shutil.copytree(llama[2] / "gguf", tmp_path / "gguf") / name
    path.write_bytes(path.read_bytes()[:-500])
    assert main(["generate", str(tmp_path / "gguf"), "4"]) == 1 and name in capsys.readouterr().err


def test_a_checkpoints_penalty_is_honoured_and_a_setting_that_cannot_be_is_refused_by_name(tmp_path, capsys):
    model = halting_model("llama")
    plain = predict(model, QUESTIONS, 1, max_new_tokens=20)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path / "model")
    found = opened(tmp_path / "model", tmp_path / "gguf").predict(QUESTIONS, max_new_tokens=20)
    assert outcome(found) == outcome(predict(model, QUESTIONS, 1, max_new_tokens=20)) != outcome(plain)
    model.generation_config.no_repeat_ngram_size = 2
    model.save_pretrained(tmp_path / "model")
    for form in (["gguf", "--llama_cpp", str(LLAMA_CPP)], ["vllm"]):
        assert main(["export", str(tmp_path / "model"), str(tmp_path / "other"), "--form", *form]) == 1
        assert "cannot honour this checkpoint's no_repeat_ngram_size=2" in capsys.readouterr().err


def test_the_context_is_the_checkpoints_and_grows_only_on_need(tmp_path):
    (model := halting_model("llama", max_position_embeddings=8192)).save_pretrained(tmp_path / "model")
    engine, questions = opened(tmp_path / "model", tmp_path / "gguf", reuses_prefix=True), ["3 + 5 ?", "3 + " * 2100]
    assert (engine.length, engine.context.length) == (8192, 1024)
    assert outcome(engine.predict(questions)) == outcome(predict(model, questions, 1))


def test_stock_llama_cpp_opens_an_export_only_if_it_would_answer_rightly(llama, tmp_path):
    from hf_latent.engines.llamacpp.context import Context

    with pytest.raises(OSError, match="could not load"):
        Context(llama[2] / "gguf/model.gguf", True)
    arguments = [llama[2] / "model", tmp_path / "chain", "--form", "gguf", "--reasoning", "explicit"]
    assert main(["export", *map(str, arguments), "--llama_cpp", str(LLAMA_CPP)]) == 0
    assert Context(tmp_path / "chain/model.gguf", True).width == 64
    assert json.loads((tmp_path / "chain/latents/export.json").read_text())["quantize"] == "f16"


def test_a_family_with_four_positions_for_each_vector_and_recurrent_layers_exports(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    shape = {"head_dim": 256, "num_key_value_heads": 1, "num_hidden_layers": 4, "initializer_range": 0.05}
    shape |= {f"linear_{name}_head_dim": 32 for name in ("key", "value")} | {"rope_parameters": rope}
    shape |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    (model := halting_model("qwen3_5_text", **shape)).save_pretrained(tmp_path / "model")
    found = opened(tmp_path / "model", tmp_path / "gguf", reuses_prefix=True).predict(QUESTIONS)
    assert outcome(found) == outcome(predict(model, QUESTIONS, 1))


@pytest.mark.parametrize("temperature", [0, 0.05])
def test_drafts_save_passes_and_change_no_token(llama, temperature, monkeypatch):
    from hf_latent.engines.llamacpp.context import Sampling

    engine, passes, found = llama[1], [], []
    feed = engine.context.feed
    monkeypatch.setattr(engine.context, "feed", lambda *args: passes.append(1) or feed(*args))
    for drafts in (0, 6):
        passes.clear()
        options = {"max_tokens": 80, "sampling": Sampling(temperature, logit_bias={1: -100, 7: 1.5, 8: 1.5}, seed=0)}
        replies = [written(engine, question, prompt_lookup_num_tokens=drafts, **options) for question in QUESTIONS]
        found.append(([reply[1] for reply in replies], torch.cat([reply[2] for reply in replies]), len(passes)))
    assert found[0][0] == found[1][0] and found[1][2] < 0.8 * found[0][2]
    assert_close(found[0][1], found[1][1], 1e-3)


def test_an_abandoned_reply_ends_at_its_next_token(llama):
    reply = llama[1].plan([5, 6], 50)
    assert len([reply.abandoned.set() for _ in llama[1].write(reply)]) == 1


def test_the_benchmark_of_steps_runs(llama, tmp_path):
    options = ["--model", llama[2] / "gguf", "--data", "task:chain", "--questions", 2, "--repeats", 1]
    assert results_of("llama_cpp_steps.py", tmp_path, *options)["no output"]["/ no output"]["median"] == 1
