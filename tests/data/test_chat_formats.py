"""For each kind of chat template, what is taught equals the template's own rendering of that turn."""

import copy
from datetime import datetime

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModel, AutoTokenizer

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import predict

from ..helpers import backbone, decoded_labels, lora, tokenizer, trainer_for

SPECIAL = ["<|turn|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>", "<|think|>", "<|channel>", "<channel|>"]
ROW = {"prompt": "3 + 5 ?", "steps": ["3 + 5", "= 1"], "completion": "1"}
USER = [{"role": "user", "content": ROW["prompt"]}]


def template(trace="", opening="", before=""):
    turns = "{% for m in messages %}<|turn|>{{ m.role }}\n" + trace + "{{ m.content }}<|end|>{% endfor %}"
    return before + turns + "{% if add_generation_prompt %}<|turn|>assistant\n" + opening + "{% endif %}"


THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
THOUGHT = "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
TEMPLATES = {
    "the model opens": template(THINK),
    "the template opens": template(THINK, "<think>\n"),
    "only with the switch": template(
        THINK, "<think>\n{% if not enable_thinking %}{{ '\\n</think>\\n\\n' }}{% endif %}"
    ),
    "thought markers": template(
        THOUGHT,
        "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
        "{% if enable_thinking %}<|think|>{% endif %}",
    ),
    "channels": "{% for m in messages %}"
    "{% if m.role == 'user' %}<|turn|>user<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|turn|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|turn|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant{% endif %}",
}


def chat_model(text, **base):
    chat = copy.deepcopy(tokenizer())
    chat.add_tokens(SPECIAL, special_tokens=True)
    chat.add_tokens(["<think>", "</think>"])
    chat.backend_tokenizer.pre_tokenizer, chat.chat_template = ByteLevel(add_prefix_space=False), text
    base = backbone(vocab_size=len(chat), max_position_embeddings=256, **base)
    return LatentForCausalLM.from_backbone(base, chat, num_latent_steps=2, prompt_format="chat"), chat


def taught(trainer):
    return trainer.processing_class.decode(trainer.train_dataset[0]["prompt_ids"]) + decoded_labels(trainer, "teacher")


@pytest.mark.parametrize("way", ["teacher_forced", "unrolled"])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_taught_turn_is_the_templates_own_and_stock_calls_reach_the_latents(kind, way, tmp_path):
    model, original = chat_model(TEMPLATES[kind])
    trainer = trainer_for(model, tmp_path, [ROW], drop_last_step=False, latent_training=way)
    reply = {"role": "assistant", "content": "1"} | dict.fromkeys(
        ("reasoning_content", "reasoning", "thinking"), "3 + 5\n= 1"
    )
    assert taught(trainer) == original.apply_chat_template([*USER, reply], tokenize=False, enable_thinking=True)
    trainer.save_model()
    inputs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        USER, add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoModel.from_pretrained(tmp_path).generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
    assert inputs.input_ids[0].tolist() == trainer.train_dataset[0]["prompt_ids"] and output.latent_counts == 2
    assert original.decode(output.sequences[0, :-1]) == taught(trainer).replace("3 + 5\n= 1", "").rpartition("1")[0]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_server_reads_the_answer_as_content_with_or_without_a_chain(kind, tmp_path):
    model, original = chat_model(TEMPLATES[kind])
    (trainer := trainer_for(model, tmp_path, [ROW], drop_last_step=False)).save_model()
    saved, prompt = AutoTokenizer.from_pretrained(tmp_path), trainer.train_dataset[0]["prompt_ids"]
    written = taught(trainer).removeprefix(original.decode(prompt))
    for chain in ("3 + 5\n= 1", ""):
        reply = original(written.replace("3 + 5\n= 1", chain), add_special_tokens=False).input_ids
        message = saved.parse_response(reply, prefix=prompt)
        assert (message["content"], message.get("reasoning_content", "")) == ("1", chain)


def test_a_template_without_reasoning_gets_its_own_turn_as_the_latent_answer():
    model, original = chat_model(template())
    trainer = trainer_for(model, rows=[ROW])
    labels = trainer.data_collator([row := trainer.train_dataset[0]])["answer_labels"]
    turn = row["prompt_ids"] + labels[labels >= 0].tolist()
    assert turn == original.apply_chat_template([*USER, {"role": "assistant", "content": "1"}]).input_ids


def test_a_template_whose_turn_does_not_follow_its_generation_prompt_is_refused():
    with pytest.raises(ValueError, match="does not continue its own generation prompt"):
        chat_model(template(opening="Well: "))


def test_a_template_that_prints_the_date_gives_the_same_ids_on_another_day(monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2040, 2, 3)

    model, original = chat_model(
        template(before="{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}")
    )
    today = model.tokenizer.apply_chat_template(USER).input_ids
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    assert model.tokenizer.apply_chat_template(USER).input_ids == today
    assert "2040" in original.apply_chat_template(USER, tokenize=False)


def with_untrained_chat_tokens(tied):
    model, _ = chat_model(template(), tie_word_embeddings=tied)
    with torch.no_grad():
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            end.weight[len(tokenizer()) :] = end.weight[len(tokenizer())].clone()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_to_stop_on_an_end_of_turn_token_that_the_base_never_learnt(tied, tmp_path):
    trainer = trainer_for(with_untrained_chat_tokens(tied), tmp_path, [ROW], peft_config=lora(r=16), max_steps=40)
    trainer.train()
    trainer.save_model()
    (one,) = predict(AutoModel.from_pretrained(tmp_path).merge_adapters(), [ROW])
    assert (one.text, one.cut_off) == ("1", False)
    assert (
        "trainable_token_indices"
        not in trainer_for(chat_model(template())[0], peft_config=lora()).model.config.adapter_config
    )


def test_a_chat_run_that_began_without_that_tokens_row_and_the_chat_cue_resumes_without_them(tmp_path, monkeypatch):
    options = {"peft_config": lora(), "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    with monkeypatch.context() as former:
        former.setattr("hf_latent.training.setup.untrained_tokens.ALIKE", 0)
        former.setattr("hf_latent.model.text.tokenizer.CHAT_CUE", "The answer is:")
        (first := trainer_for(with_untrained_chat_tokens(True), tmp_path, [ROW], **options)).train()
    (second := trainer_for(with_untrained_chat_tokens(True), tmp_path, [ROW], **options)).train(
        str(tmp_path / "checkpoint-2")
    )
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
