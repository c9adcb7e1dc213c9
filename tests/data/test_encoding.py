"""From text to ids: bare questions, chats, thinking models, and rows that are too long."""

import copy
import json

import pytest
import torch
from datasets import Dataset
from jinja2 import TemplateError
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModel, AutoTokenizer, TextIteratorStreamer, pipeline

from hf_latent import LatentForCausalLM, load_examples
from hf_latent.data.encoding import Encoder, tokenize
from hf_latent.data.tasks import TASKS, generate_rows
from hf_latent.evaluation import predict

from ..helpers import backbone, decoded_labels, latent_model, tokenizer, trainer_for

TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    + "{% for m in messages %}<|turn|>{{ m.role }}\n TRACE{{ m.content }}<|end|>\n{% endfor %}"
)
PLAIN = TURNS.replace(" TRACE", "") + "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
THINKING = (
    TURNS.replace(" TRACE", "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}")
    + "{% if add_generation_prompt %}<|turn|>assistant\n"
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}OPENER{% endif %}{% endif %}"
)
QUESTION = [{"role": "system", "content": "4"}, {"role": "user", "content": "3 + 5 ?"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CHAT = {"messages": [*QUESTION, {"role": "assistant", "content": "<think>3 + 5\n\n= 1</think>1"}]}


def chat_model(template, adds_space=True):
    chat = copy.deepcopy(tokenizer())
    chat.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    chat.add_tokens(["<think>", "</think>"])
    chat.chat_template = template
    # As in real tokenizers, a text gets no space that it does not have.
    chat.backend_tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=adds_space)
    return LatentForCausalLM.from_backbone(
        backbone(vocab_size=len(chat), max_position_embeddings=256), chat, num_latent_steps=2
    )


def test_a_chat_is_encoded_by_its_template_with_tools_and_ends_with_its_end_of_turn():
    trainer = trainer_for(chat_model(PLAIN), rows=[CHAT | {"tools": TOOLS}])
    chat, row = trainer.processing_class, trainer.train_dataset[0]
    assert row["prompt_ids"] == chat.apply_chat_template(QUESTION, tools=TOOLS, add_generation_prompt=True).input_ids
    assert "add" in chat.decode(row["prompt_ids"]) and chat.chat_template == PLAIN
    assert decoded_labels(trainer, "answer") == " 1<|end|>"
    assert trainer.model.config.think_close_ids is None


def test_bare_questions_replace_the_chat_template_only_in_the_saved_copy():
    model = chat_model(PLAIN)
    original = model.tokenizer
    trainer = trainer_for(model)
    assert trainer.processing_class.apply_chat_template(QUESTION[1:]).input_ids == original("3 + 5 ?").input_ids
    assert original.chat_template == PLAIN and tokenizer().padding_side == "right"


@pytest.mark.slow
@pytest.mark.parametrize("opener", ["", "<think>\n"], ids=["the model opens", "the template opens"])
def test_a_thinking_model_takes_its_tags_from_its_template(opener, tmp_path):
    trainer = trainer_for(
        chat_model(THINKING.replace("OPENER", opener)), tmp_path, rows=[CHAT], max_steps=60, written_chain_interval=2
    )
    trainer.train()
    trainer.save_model()
    model, chat = AutoModel.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    inputs = chat.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    length, streamer = inputs.input_ids.shape[1], TextIteratorStreamer(chat, skip_prompt=True)

    def written(ids):
        return chat.decode(ids[0, length:]).replace(" ", "")

    latent = model.generate(**inputs, streamer=streamer, return_dict_in_generate=True)
    assert opener + written(latent.sequences) == "<think>\n\n</think>\n\n1<|end|>"
    assert "".join(streamer).replace(" ", "") == written(latent.sequences)
    assert latent.latent_counts.tolist() == [2] and latent.exit_depths.shape[1] == latent.sequences.shape[1] - length
    assert opener + written(model.generate(**inputs, reasoning="explicit")) == "<think>\n3+5\n=1\n</think>\n\n1<|end|>"
    assert [predict(model, [{"prompt": QUESTION}], reasoning=mode)[0].answer for mode in ("latent", "explicit")] == [
        "1",
        "1",
    ]

    closed = chat.apply_chat_template(QUESTION, add_generation_prompt=True, enable_thinking=False, return_tensors="pt")
    output = model.generate(**closed, return_dict_in_generate=True)
    assert output.latent_counts.tolist() == [0] and torch.equal(output.sequences, model.backbone.generate(**closed))
    with pytest.raises(ValueError, match="some prompts close"):
        model.generate(**chat.pad({"input_ids": [inputs.input_ids[0], closed.input_ids[0]]}, return_tensors="pt"))


@pytest.mark.parametrize("template", [PLAIN, None], ids=["its own template", "none"])
def test_a_chat_reply_begins_with_no_space_and_a_prefilled_one_is_refused(template, tmp_path):
    trainer = trainer_for(chat_model(template, adds_space=False), tmp_path, rows=[CHAT], max_steps=20)
    trainer.train()
    trainer.save_model()
    chat = pipeline("text-generation", str(tmp_path), do_sample=False)
    assert chat(QUESTION)[0]["generated_text"][-1] == {"role": "assistant", "content": "1"}
    with pytest.raises((ValueError, TemplateError), match="prefilled reply"):
        chat([*QUESTION, {"role": "assistant", "content": "It is"}])


def test_a_template_that_always_closes_the_block_is_refused():
    with pytest.raises(ValueError, match="closes the think block"):
        trainer_for(chat_model(THINKING.replace("OPENER", "<think>\n\n</think>\n\n")), rows=[CHAT])


def test_a_space_leads_the_answer_unless_the_cue_ends_in_one():
    seen = []

    class Spy(Encoder):
        def text_ids(self, texts, special=False):
            seen.extend(texts)
            return super().text_ids(texts, special)

    for cue in ("So:", "So:\n"):
        Spy(tokenizer(), latent_model(cue=cue).config)({"prompt": ["4"], "steps": [[]], "completion": ["2"]})
    assert [text for text in seen if "2" in text] == [" 2", "2"]


def with_long_rows(count):
    return [{"prompt": "4 " * (100 if index < count else 2), "completion": "1"} for index in range(100)]


def test_a_few_long_rows_are_dropped_counted_and_reported(caplog):
    trainer = trainer_for(latent_model(), rows=with_long_rows(5), max_length=50)
    assert len(trainer.train_dataset) == 95 and trainer.data_summary["dropped_rows"] == 5
    assert "5 of 100 rows" in caplog.text


def test_losing_more_than_the_allowed_share_names_the_length_that_is_needed():
    with pytest.raises(ValueError, match=r"6 of 100 rows.*Set max_length to 113"):
        trainer_for(latent_model(), rows=with_long_rows(6), max_length=50)
    assert len(trainer_for(latent_model(), rows=with_long_rows(6), max_length=113).train_dataset) == 100
    assert (
        len(trainer_for(latent_model(), rows=with_long_rows(6), max_length=50, max_dropped_ratio=0.1).train_dataset)
        == 94
    )
    with pytest.raises(ValueError, match="6 of 100 rows"):
        list(
            trainer_for(
                latent_model(), rows=Dataset.from_list(with_long_rows(6)).to_iterable_dataset(), max_length=50
            ).train_dataset
        )


def test_tokenizing_a_file_again_uses_the_cache_until_the_format_changes(tmp_path, monkeypatch):
    path, calls, encode = tmp_path / "rows.jsonl", [], Encoder.__call__
    path.write_text("".join(json.dumps(row) + "\n" for row in generate_rows("chain", size=5)))
    monkeypatch.setattr(Encoder, "__call__", lambda self, columns: calls.append(1) or encode(self, columns))
    counts = []
    for cue in ("So:", "So:", "Thus:"):
        model = latent_model(cue=cue)
        tokenize(load_examples(path), Encoder(model.tokenizer, model.config))
        counts.append(len(calls))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("task", TASKS)
def test_held_out_questions_of_a_task_are_never_trained_on(task):
    train, test, validation = (
        {row["prompt"] for row in generate_rows(task, split, size, seed)}
        for split, size, seed in (("train", 5000, 0), ("test", 1000, 1), ("validation", 1000, 2))
    )
    assert len(test) == len(validation) == 1000 and not (train & test or train & validation or test & validation)


def test_the_terse_arithmetic_has_the_wordy_ones_questions_and_results():
    for terse, wordy in zip(
        *(generate_rows(task, "test", 50) for task in ("arithmetic_terse", "arithmetic")), strict=True
    ):
        assert terse | {"steps": wordy["steps"]} == wordy and terse["steps"][-1][-1] == terse["completion"]
        assert terse["prompt"].endswith(" ".join(step[:-2] for step in terse["steps"]) + "?")


def test_the_tasks_answers_are_right():
    for row in generate_rows("chain", size=200):
        first, *rest = row["prompt"].removesuffix(" ?").split()
        expression = (
            "(" * (len(rest) // 2)
            + first
            + "".join(f"{sign}{operand})" for sign, operand in zip(rest[::2], rest[1::2], strict=True))
        )
        assert str(eval(expression) % 7) == row["completion"] == row["steps"][-1][-1]
    for row in generate_rows("shuffle", size=200):
        order, *pairs = row["prompt"].removesuffix(" ?").split(" , ")
        for pair, step in zip(pairs, row["steps"], strict=True):
            assert (order := order.translate(str.maketrans(pair, pair[::-1]))) == step
        assert order == row["completion"]
    for row in generate_rows("graph", size=200):
        edges, question = row["prompt"].split(" . ")
        following, (first, _, second, _, node, _) = dict(edge.split() for edge in edges.split(" , ")), question.split()
        while node in following:
            node = following[node]
        assert node == row["completion"] and node in (first, second) and first != second
