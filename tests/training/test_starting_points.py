"""Training from what a user already has, and on several data sets."""

import copy
import json
import re

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_latent import LatentForCausalLM
from hf_latent.cli import main
from hf_latent.data import mix_examples
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import predict

from ..helpers import assert_close, backbone, encode, latent_model, lora, tokenizer, trainer_for

ROWS = generate_rows("chain3", size=4)
REPLIES = {"hello": "hi there", "bye": "see you"}
CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]}
    for text, reply in REPLIES.items()
]
IDS = torch.tensor([[5, 6, 7]])


def new_model(**config):
    return LatentForCausalLM.from_backbone(backbone(), tokenizer(), **config)


def save_adapter(folder, config, **base):
    backbone(**base).save_pretrained(folder / "base"), tokenizer().save_pretrained(folder / "base")
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), config)
    tuned.save_pretrained(folder / "adapter")
    return tuned


def test_an_adapter_is_a_base_and_what_is_trained_on_it_keeps_it(tmp_path, capsys):
    tuned = save_adapter(tmp_path, lora(init_lora_weights=False))
    model = LatentForCausalLM.from_backbone(tmp_path / "adapter")
    assert_close(model(IDS).logits, tuned(IDS).logits)
    trainer = trainer_for(model, tmp_path / "out", ROWS, lora())
    trainer.train()
    trainer.save_model()
    loaded = LatentForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(loaded(IDS).logits, model(IDS).logits)
    with loaded.disable_adapter():
        assert_close(loaded(IDS).logits, tuned(IDS).logits)
    with pytest.raises(ValueError, match="small form would lose that"):
        model.save_pretrained(tmp_path / "small", include_backbone=False)
    (rows := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    assert main(["data", str(rows), "--model_name_or_path", str(tmp_path / "adapter")]) == 0
    flags = ["--output_dir", str(tmp_path / "eval"), "--max_new_tokens", "2"]
    assert main(["eval", str(tmp_path / "adapter"), str(rows), *flags]) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "no merged form"),
        (LoraConfig(target_modules=["lm_head"], init_lora_weights=False), "changes its logits"),
    ],
)
def test_an_adapter_that_cannot_be_merged_exactly_is_refused_or_right(config, message, tmp_path):
    tuned = save_adapter(tmp_path, config, tie_word_embeddings=True)
    try:
        model = LatentForCausalLM.from_backbone(tmp_path / "adapter")
    except ValueError as error:
        assert message in str(error)
    else:
        model.save_pretrained(tmp_path / "out")
        assert_close(LatentForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits, tuned(IDS).logits)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_checkpoint_loaded_in_4_bits_is_saved_by_its_bases_name_only_if_it_has_those_weights(is_changed, tmp_path):
    backbone().save_pretrained(tmp_path / "base"), tokenizer().save_pretrained(tmp_path / "base")
    model = LatentForCausalLM.from_backbone(tmp_path / "base")
    model.config.base_model_name_or_path = "owner/base"
    model.backbone.lm_head.weight.data += is_changed
    model.save_pretrained(tmp_path / "whole", include_backbone=True)
    quantized = LatentForCausalLM.from_pretrained(
        tmp_path / "whole", quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    if is_changed:
        with pytest.raises(ValueError, match="load it again without quantization_config"):
            quantized.save_pretrained(tmp_path / "small")
    else:
        quantized.save_pretrained(tmp_path / "small")
        assert json.loads((tmp_path / "small/config.json").read_text())["base_model_name_or_path"] == "owner/base"


@pytest.mark.parametrize(
    ("way", "options", "steps", "latents", "notice"),
    [
        ("teacher_forced", {}, 5, 5, "grows from 3 to 5"),
        ("teacher_forced", {}, 1, 3, None),
        ("teacher_forced", {"num_latent_steps": 3}, 5, 3, "share latents"),
        ("unrolled", {}, 5, 3, "pass num_latent_steps=5"),
    ],
)
def test_rows_with_more_steps_get_more_latents_or_a_notice(way, options, steps, latents, notice, tmp_path, caplog):
    trainer = trainer_for(new_model(), tmp_path, ROWS, latent_training=way)
    trainer.save_model()
    model = LatentForCausalLM.from_pretrained(tmp_path, **options)
    caplog.clear()
    trainer_for(model, rows=[row | {"steps": ["1 + 1 = 2"] * steps} for row in ROWS]).train()
    assert model.config.num_latent_steps == latents
    assert notice in caplog.text if notice else "num_latent_steps" not in caplog.text


@pytest.mark.parametrize("streams", [False, True])
def test_a_mix_has_every_row_once_and_makes_questions_chats(streams):
    questions = Dataset.from_list([row | {"extra": 1} for row in ROWS])
    mixed = list(mix_examples(questions.to_iterable_dataset() if streams else questions, CHATS))
    found = {row["prompt"][0]["content"]: (row["steps"], row["completion"]) for row in mixed}
    expected = {row["prompt"]: (row["steps"], row["completion"]) for row in ROWS}
    assert len(mixed) == 6 and found == expected | {text: ([], reply) for text, reply in REPLIES.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"written_chain_interval": 2},
        pytest.param({"latent_training": "unrolled"}, marks=pytest.mark.slow),
        {"latents": 0},
    ],
    ids=str,
)
def test_an_ordinary_chat_is_learnt_with_no_cue_beside_the_questions(options, tmp_path):
    options = dict(options)
    model, rows = new_model(num_latent_steps=options.pop("latents", 3)), mix_examples(ROWS[:2], CHATS)
    trainer = trainer_for(model, tmp_path, rows, max_steps=100, gate_weight=0, **options)
    trainer.train()
    trainer.save_model()
    model = LatentForCausalLM.from_pretrained(tmp_path)
    assert not set(model.config.cue_ids) & set(model.config.reply_layout().slots())
    for reasoning in ("latent", "explicit") if model.thinker else ("explicit",):
        replies = predict(model, list(REPLIES), reasoning=reasoning)
        assert [(reply.text.strip(), reply.answer) for reply in replies] == [(text, text) for text in REPLIES.values()]
        answers = predict(model, ROWS[:2], reasoning=reasoning)
        assert [answer.answer for answer in answers] == [row["completion"] for row in ROWS[:2]]
        assert ("The answer is:" in answers[0].text) == (reasoning == "explicit")


def test_a_run_that_began_with_a_cue_before_its_chats_resumes_with_it(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "latent_training": "unrolled"}
    whole = trainer_for(latent_model(plain_replies=False), tmp_path, CHATS, **saving)
    whole.train()
    config = json.loads((path := tmp_path / "checkpoint-1/config.json").read_text())
    path.write_text(json.dumps({name: value for name, value in config.items() if name != "plain_replies"}))
    resumed = trainer_for(latent_model(), tmp_path, CHATS, **saving)
    assert resumed.model.config.plain_replies
    resumed.train(path.parent)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)
    assert not resumed.model.config.plain_replies


@pytest.mark.slow
def test_a_published_model_that_trains_on_keeps_the_latents_that_it_had(tmp_path):
    def first_loss(model):
        trainer = trainer_for(model, rows=ROWS, max_steps=1, latent_noise=0)
        trainer.train()
        return trainer.state.log_history[0]["loss/next_latent"]

    trainer = trainer_for(new_model(), tmp_path, ROWS, max_steps=60, teacher_weight=0)
    trainer.train()
    trainer.save_model()
    with_own_encoder = first_loss(copy.deepcopy(trainer.model))
    # Two unrelated codes of unit variance differ by 2.
    assert first_loss(LatentForCausalLM.from_pretrained(tmp_path)) <= with_own_encoder + 0.02 < 0.5


@pytest.mark.slow
def test_a_run_forecasts_its_time_and_reports_accuracy_without_changing_the_weights(capsys):
    trainers = [
        trainer_for(
            latent_model(),
            rows=ROWS,
            eval_rows=ROWS * 30,
            max_steps=12,
            max_new_tokens=2,
            per_device_eval_batch_size=120,
            **options,
        )
        for options in ({}, {"eval_strategy": "no"})
    ]
    for trainer in trainers:
        trainer.train()
    reports = [[entry for entry in trainer.state.log_history if "eval_accuracy" in entry] for trainer in trainers]
    assert [[(entry["step"], entry["eval_generated_rows"]) for entry in part] for part in reports] == [
        [(5, 100), (10, 100)],
        [],
    ]
    assert_close(*(trainer.model.state_dict() for trainer in trainers), 0)
    assert trainers[0].evaluate()["eval_generated_rows"] == 120
    assert re.search(r"8/12 .*\nExpected time: \d+ s for 12 updates.*Peak memory so far: \d", capsys.readouterr().out)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("latents", [0, 3])
def test_near_the_position_limit_a_batch_stays_whole_and_each_row_keeps_its_room(family, latents, monkeypatch):
    model = latent_model(family, base={"max_position_embeddings": 24}, num_latent_steps=latents)
    questions, options = ["4", "1 * 2 - 4 + 6 ?", "3 + 5 ?"], {"max_new_tokens": 30, "suppress_tokens": [1]}
    alone = [predict(model, [question], **options)[0] for question in questions]
    calls, generate = [], model.generate
    monkeypatch.setattr(model, "generate", lambda **given: calls.append(1) or generate(**given))
    together = predict(model, questions, **options)
    assert [(found.token_ids, found.cut_off) for found in together] == [(found.token_ids, True) for found in alone]
    room = 25 - len(model.config.reply_layout().slots()) - encode(model, questions).attention_mask.sum(1)
    assert len(calls) == 1 and [len(found.token_ids) for found in together] == room.tolist()
