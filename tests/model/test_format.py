"""Checkpoints of every released format must open whole. Never regenerate these files; add a folder for a new format."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from ..helpers import assert_close

FOLDER = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("form", ["small", "whole"])
def test_a_checkpoint_of_format_1_gives_its_recorded_outputs(form):
    expected = json.loads((FOLDER / "expected.json").read_text())
    model = AutoModel.from_pretrained(FOLDER / form, base_model_name_or_path=str(FOLDER / "base"))
    inputs = AutoTokenizer.from_pretrained(FOLDER / form)(expected["questions"], padding=True, return_tensors="pt")
    assert model.config.includes_backbone == (form == "whole")
    for case in expected["cases"]:
        output = model.generate(**inputs, return_dict_in_generate=True, **case["options"])
        assert {name: output[name].tolist() for name in case["outputs"]} == case["outputs"]
    states = model.generate(**inputs, halt_threshold=None, return_dict_in_generate=True).latent_states
    assert_close(states, torch.tensor(expected["latent_states"]))
    assert_close(model.pmps(states, states.flip(0))[0], torch.tensor(expected["pmps_loss"]), 1e-3)


def test_a_checkpoint_of_format_1_keeps_its_exit_vocabulary():
    questions = json.loads((FOLDER / "expected.json").read_text())["questions"]
    expected = json.loads((FOLDER / "exit_vocab/expected.json").read_text())
    model = AutoModel.from_pretrained(FOLDER / "exit_vocab", base_model_name_or_path=str(FOLDER / "base"))
    inputs = AutoTokenizer.from_pretrained(FOLDER / "small")(questions, padding=True, return_tensors="pt")
    output = model.generate(**inputs, return_dict_in_generate=True)
    assert {name: output[name].tolist() for name in expected} == expected


def test_a_checkpoint_of_format_2_gives_its_recorded_outputs():
    folder = FOLDER.with_name("format_2")
    questions = json.loads((FOLDER / "expected.json").read_text())["questions"]
    model = AutoModel.from_pretrained(folder / "mixed", base_model_name_or_path=str(FOLDER / "base"))
    inputs = AutoTokenizer.from_pretrained(FOLDER / "small")(questions, padding=True, return_tensors="pt")
    assert (model.config.format_version, model.config.reasoning, model.config.latent_projection) == (2, "mixed", False)
    assert model.generate(**inputs, max_new_tokens=8).tolist() == json.loads((folder / "expected.json").read_text())


def test_a_checkpoint_of_format_2_keeps_its_attention_maps_its_latent_exits_and_auto():
    folder = FOLDER.with_name("format_2") / "exits"
    questions = json.loads((FOLDER / "expected.json").read_text())["questions"]
    model = AutoModel.from_pretrained(folder, base_model_name_or_path=str(FOLDER / "base"))
    inputs = AutoTokenizer.from_pretrained(FOLDER / "small")(questions, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True)
    expected = json.loads((folder / "expected.json").read_text())
    mapped = model.exit_maps["0"](model.embed(inputs.input_ids[:1]))[0, -1]
    assert_close(mapped, torch.tensor(expected.pop("mapped")))
    assert {name: output[name].tolist() for name in expected} == expected


def test_a_checkpoint_of_format_3_keeps_its_scaled_states_and_its_halting():
    folder = FOLDER.with_name("format_3")
    questions = json.loads((FOLDER / "expected.json").read_text())["questions"]
    model = AutoModel.from_pretrained(folder, base_model_name_or_path=str(FOLDER / "base"))
    inputs = AutoTokenizer.from_pretrained(FOLDER / "small")(questions, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True)
    expected = json.loads((folder / "expected.json").read_text())
    assert (model.config.format_version, model.config.scales_states) == (3, True)
    assert_close(output.latents[:, 0], torch.tensor(expected.pop("first_latents")))
    assert {name: output[name].tolist() for name in expected} == expected


def test_a_checkpoint_of_format_4_keeps_its_thoughts_and_their_probabilities():
    folder = FOLDER.with_name("format_4")
    questions = json.loads((FOLDER / "expected.json").read_text())["questions"]
    model = AutoModel.from_pretrained(folder, base_model_name_or_path=str(FOLDER / "base"))
    inputs = AutoTokenizer.from_pretrained(FOLDER / "small")(questions, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True)
    expected = json.loads((folder / "expected.json").read_text())
    scored = model.score(completion_ids=output.sequences[:, -1:], thought_ids=output.thought_ids, **inputs)
    assert model.config.format_version == 4 and output.thought_ids.shape[2] > 2
    assert_close(scored.thought_logprobs.sum((1, 2)), torch.tensor(expected.pop("thought_logprobs")), 1e-3)
    assert {name: output[name].tolist() for name in expected} == expected


def test_a_checkpoint_of_format_3_keeps_its_teacher_forced_exits_and_its_plain_replies():
    folder = FOLDER.with_name("format_3") / "exits"
    questions = json.loads((FOLDER / "expected.json").read_text())["questions"]
    model = AutoModel.from_pretrained(folder, base_model_name_or_path=str(FOLDER / "base"))
    inputs = AutoTokenizer.from_pretrained(FOLDER / "small")(questions, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True)
    expected = json.loads((folder / "expected.json").read_text())
    assert model.config.plain_replies and model.latent_exits.predicts_latents
    assert_close(output.latents, torch.tensor(expected.pop("latents")), 1e-3)
    assert {name: output[name].tolist() for name in expected} == expected
