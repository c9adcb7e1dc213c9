"""Whole runs with readable latents: what they choose, save and resume."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import AutoModel, BitsAndBytesConfig

from hf_latent import LatentForCausalLM, LatentTrainer, load_examples
from hf_latent.cli import main
from hf_latent.data import mix_examples
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import Prediction, predict
from hf_latent.evaluation.chunk_thresholds import choose_threshold

from ..data.test_chat_formats import ROW, TEMPLATES, USER, chat_model
from ..engines.models import CHATS
from ..helpers import arguments, assert_close, backbone, latent_model, lora, tokenizer, trainer_for
from .models import CODE, ROWS, learnt, new_model, readable_trainer, stir


def taught(trainer, index=0):
    labels = trainer.data_collator([trainer.train_dataset[index]])["reply_labels"]
    return trainer.processing_class.decode(labels[labels >= 0])


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_thinking_model_is_taught_its_templates_own_turn(kind):
    model, original = chat_model(TEMPLATES[kind])
    trainer = readable_trainer(model, rows=[ROW])
    reply = {"role": "assistant", "content": "1"} | dict.fromkeys(
        ("reasoning_content", "reasoning", "thinking"), "3 + 5\n= 1"
    )
    fed = original.decode(trainer.train_dataset[0]["prompt_ids"] + model.config.think_open_ids)
    assert fed + taught(trainer) == original.apply_chat_template([*USER, reply], tokenize=False, enable_thinking=True)


@pytest.mark.slow
def test_a_thinking_model_gives_thoughts_answers_and_ordinary_replies(tmp_path):
    model = chat_model(TEMPLATES["the model opens"], initializer_range=0.05)[0]
    model = AutoModel.from_pretrained(learnt(model, tmp_path, mix_examples(ROWS[:2], CHATS)))
    *thinking, plain = predict(model, [*ROWS[:2], "hi"])
    for found, row in zip(thinking, ROWS, strict=False):
        assert ("".join(found.thoughts), found.answer) == ("\n".join(row["steps"]), row["completion"])
    assert ("".join(plain.thoughts), plain.answer, plain.cut_off) == ("", "a b é", False)


@pytest.mark.parametrize("trace", [CODE, "One line.  Two sentences.", "a\n  b\n\tc", "a\n \nb"])
def test_a_trace_in_a_file_is_taught_with_its_white_space(trace, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(
        json.dumps({"question": "3", "response": f"<think>\n{trace}\n</think>4"})
    )
    assert taught(readable_trainer(new_model(), rows=load_examples(str(path)))) == f" {trace}\n The answer is: 4</s>"


def test_a_chain_that_holds_the_cue_changes_the_default_cue_and_refuses_a_given_one(caplog):
    rows = [{"prompt": "3", "steps": ["So The answer is: 3", "no"], "completion": "4"}]
    assert taught(readable_trainer(new_model(), rows=rows)) == " So The answer is: 3\nno\n Final answer: 4</s>"
    assert "so the cue is 'Final answer:'" in caplog.text
    with pytest.raises(ValueError, match="some chains hold the cue"):
        readable_trainer(new_model(cue="The answer is:"), rows=rows)


def weights(trainer):
    return trainer.model.stored_weights()[1]


@pytest.mark.slow
@pytest.mark.parametrize("by_arguments", [True, False])
def test_a_run_resumes_exactly_and_keeps_its_method(by_arguments, tmp_path):
    options = {"rows": generate_rows("chain", size=120), "peft_config": lora(), "max_steps": 4, "save_steps": 2}
    options |= {"save_strategy": "steps", "gradient_accumulation_steps": 2, "max_new_tokens": 1}
    options |= {"learning_rate": 1e-4, "eval_generation_rows": 2}
    whole = readable_trainer(new_model(), tmp_path / "whole", **options)
    stir(whole.model.codec, 2)
    whole.train()
    assert whole.state.log_history[3]["chunk/tokens_per_latent"] > 1.1
    checkpoint = str(tmp_path / "whole/checkpoint-2")
    given = {"resume_from_checkpoint": checkpoint} if by_arguments else {}
    resumed = trainer_for(new_model(), tmp_path / "resumed", **options, **given)
    resumed.train(None if by_arguments else checkpoint)
    assert_close(weights(resumed), weights(whole), 0)
    assert resumed.findings == whole.findings and len(resumed.train_dataset) == 109


@pytest.mark.slow
def test_a_4_bit_base_trains_saves_and_answers(tmp_path):
    backbone().save_pretrained(tmp_path / "base")
    quantized = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = LatentForCausalLM.from_backbone(tmp_path / "base", tokenizer(), **quantized)
    trainer = readable_trainer(model, tmp_path / "out", ROWS[:2], lora(r=16), max_steps=40, chunk_threshold=0.5)
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[-2]["chunk/tokens_per_latent"] > 1.5
    loaded = AutoModel.from_pretrained(tmp_path / "out", **quantized)
    assert predict(loaded, ROWS[:1])[0].thoughts == predict(model, ROWS[:1])[0].thoughts != []


@pytest.mark.slow
def test_further_training_keeps_the_decoders_tokens_adds_new_ones_and_measures_again(reader):
    before, rows = reader.codec.vocabulary[: reader.codec.count_tokens()].tolist(), [ROW | {"steps": ["Z"]}]
    trainer = trainer_for(reader, rows=rows, eval_rows=ROWS, learning_rate=0)
    assert reader.codec.vocabulary.tolist()[: len(before) + 2] == [*before, tokenizer().convert_tokens_to_ids("Z"), -1]
    trainer.train()
    assert trainer.findings["measured"][1]["accuracy"] == 1 and "tokens a latent" in trainer.findings["text"]
    assert reader.config.chunk_threshold == trainer.findings["chunk_threshold"] < 1
    assert trainer.findings["text"] in trainer.describe_run()["notes"]


@pytest.mark.slow
def test_a_given_threshold_selects_readable_latents_and_stays(checkpoint, caplog):
    rows = generate_rows("chain", size=120)
    trainers = [
        trainer_for(new_model(), rows=rows, chunk_threshold=0.0),
        trainer_for(new_model(chunk_threshold=0.0), rows=rows),
        trainer_for(AutoModel.from_pretrained(checkpoint, chunk_threshold=0.0), rows=rows),
    ]
    assert "latent_training='readable', and not 'teacher_forced', because of chunk_threshold" in caplog.text
    for trainer in trainers:
        trainer.train()
        assert (trainer.model.config.chunk_threshold, trainer.findings) == (0, {})


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_a_run_measures_its_threshold_on_rows_that_it_does_not_train_on(streams, capsys):
    rows = Dataset.from_list(generate_rows("chain", size=110))
    trainer = readable_trainer(
        new_model(), rows=rows.to_iterable_dataset() if streams else rows, eval_generation_rows=2
    )
    trained = {row["prompt"] for row in trainer.train_dataset}
    assert (
        len(trainer._held_out) == 10
        and len(trained) > 90
        and trained.isdisjoint(row["prompt"] for row in trainer._held_out)
    )
    trainer.train()
    assert trainer.model.config.chunk_threshold == 1 and "answers token by token" in capsys.readouterr().out


def test_with_too_few_rows_a_run_says_that_its_threshold_is_untested(capsys):
    (trainer := readable_trainer(new_model())).train()
    assert len(trainer.train_dataset) == 12 and "so it is 0.9, untested" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("right", "latents", "expected"),
    [
        ((60, 79, 80, 80, 80, 80), (3, 4, 5, 6, 8, 20), 0.7),
        # A higher threshold is not always safer.
        ((90, 95, 97, 60, 40, 13), (3, 4, 5, 6, 8, 20), 0.8),
        ((60, 60, 60, 60, 70, 80), (3, 4, 5, 6, 8, 20), 1),
        ((60, 60, 60, 60, 80, 80), (3, 4, 5, 6, 19.5, 20), 1),
        ((80, 80, 80, 80, 80, 80), (4, 4, 4, 4, 8, 20), 0.9),
        ((1, 1, 1, 0, 0, 0), (3, 4, 5, 6, 8, 20), 1),
    ],
)
def test_the_threshold_is_the_fastest_that_has_not_lost_accuracy(right, latents, expected):
    def answer(rows, progress, chunk_threshold):
        index = (0.5, 0.7, 0.8, 0.9, 0.97, 1).index(chunk_threshold)
        texts = [row["completion"] if number < right[index] else "no" for number, row in enumerate(rows)]
        return [Prediction(text, text, [], [], latents[index], False, 0, thought_tokens=20) for text in texts]

    found = choose_threshold(answer, [{"completion": str(number)} for number in range(100)])
    assert found["chunk_threshold"] == expected and ("token by token" in found["text"]) == (expected == 1)


def test_a_given_count_does_not_cut_a_chain_and_the_run_says_so(caplog):
    trainer = readable_trainer(latent_model(), rows=ROWS)
    assert trainer.model.config.num_latent_steps > max(trainer.train_dataset["length"])
    assert "num_latent_steps has no effect" in caplog.text


@pytest.mark.parametrize(
    "options", [{"tokens_per_latent": 4}, {"halt_weight": 1}, {"teacher_weight": 0}, {"step_decay": 0.5}], ids=str
)
def test_another_methods_argument_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} cannot go with latent_training='readable'"):
        readable_trainer(new_model(), **options)


@pytest.mark.slow
def test_a_readable_checkpoint_cannot_change_its_method_and_a_teacher_forced_one_can_become_readable(reader, caplog):
    with pytest.raises(ValueError, match="readable latents cannot go with latent_training='teacher_forced'"):
        trainer_for(reader, latent_training="teacher_forced")
    trainer_for(model := new_model(), latent_training="teacher_forced").train()
    readable_trainer(model).train()
    assert "trained with latent_training='teacher_forced', and go on with 'readable'" in caplog.text
    assert predict(model, ["3"])[0].thoughts and model.thinker is None


def test_an_own_optimizer_trains_the_codec():
    model = new_model()
    optimizers = torch.optim.SGD(model.parameters(), 0.1), None
    trainer = LatentTrainer(model, arguments(latent_training="readable"), train_dataset=ROWS, optimizers=optimizers)
    trainer.train()
    assert model.codec.first.down.weight.any()


def test_the_commands_show_the_thoughts_as_text(checkpoint, reader, tmp_path, capsys):
    thoughts = predict(reader, ROWS[1:2])[0].thoughts
    assert main(["generate", str(checkpoint), ROWS[1]["prompt"]]) == 0
    shown = capsys.readouterr()
    assert shown.out == "1 6 0 6\n" and "│".join(filter(None, thoughts)).replace("\n", "↵") in shown.err
    assert main(["inspect", str(checkpoint), ROWS[1]["prompt"], "--output", str(tmp_path / "page.html")]) == 0
    page, shown = (tmp_path / "page.html").read_text(), capsys.readouterr().out
    for number, thought in enumerate(thoughts, 1):
        assert not thought or (
            f'<code title="z{number}">{thought}</code>' in page and f"z{number}: {thought!r}" in shown
        )
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    assert main(["eval", str(checkpoint), str(path), "--controls", "--output_dir", str(tmp_path / "eval")]) == 0
    modes = json.loads((tmp_path / "eval/results.json").read_text())["sets"][str(path)]
    assert modes["latent"]["accuracy"] == 1 and modes["latent"]["tokens_per_latent"] > 2 and "auto" not in modes


def test_a_chain_that_the_sample_misses_still_changes_the_cue_and_fits_the_limit(monkeypatch):
    monkeypatch.setattr("hf_latent.training.methods.readable.method.SAMPLED_ROWS", 2)
    rows = [dict(ROW) for _ in range(300)]
    rows[1]["steps"], rows[3]["steps"] = ["So The answer is:"], ["3 " * 100]
    config = readable_trainer(new_model(), rows=rows).model.config
    assert config.cue == "Final answer:" and config.num_latent_steps > 200


@pytest.mark.slow
def test_a_long_row_among_the_held_out_ones_does_not_stop_the_measurement():
    rows = generate_rows("chain", size=150)
    held = readable_trainer(new_model(), rows=rows)._held_out[0]["prompt"]
    rows = [row | {"steps": ["3 " * 200]} if row["prompt"] == held else row for row in rows]
    trainer = readable_trainer(new_model(), rows=rows, eval_generation_rows=1, max_steps=1)
    trainer.train()
    assert trainer.findings["rows"] == 1


def test_a_run_that_cannot_measure_keeps_the_checkpoints_threshold(reader):
    trainer_for(reader).train()
    assert reader.config.chunk_threshold == 0.7


def test_annotations_are_dropped_without_the_white_space_around_them(tmp_path):
    row = {"question": "3", "answer": "So:\n  <<2+2=4>>\n  a is <<2*2=4>>4\n#### 4"}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert load_examples(str(path))[0]["steps"] == ["So:", "  <<2+2=4>>", "  a is 4"]


@pytest.mark.parametrize(("spread", "rate"), [(0.005, 3e-4), (0.05, 7.5e-4), (0.5, 2e-3)])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_default_rate_follows_the_size_of_the_stored_weights(family, spread, rate):
    trainer = readable_trainer(new_model(family, {"initializer_range": spread}), peft_config=lora(), learning_rate=None)
    assert trainer.args.learning_rate == pytest.approx(rate, rel=0.05)
