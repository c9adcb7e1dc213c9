"""A small checkpoint is only right on the base that it was trained on."""

import json

import pytest
import torch
from transformers import AutoModel, BitsAndBytesConfig

from hf_latent import LatentForCausalLM
from hf_latent.model.publishing import upload

from ..helpers import backbone, latent_model, lora, tokenizer, trainer_for, with_random_lora


@pytest.fixture
def small(tmp_path):
    backbone().bfloat16().save_pretrained(tmp_path / "base")
    model = LatentForCausalLM.from_backbone(tmp_path / "base", tokenizer(), dtype=torch.bfloat16)
    with_random_lora(model).save_pretrained(tmp_path / "small", include_backbone=False)
    return tmp_path / "small"


def test_a_changed_base_is_refused_in_another_dtype_too(small):
    assert AutoModel.from_pretrained(small, dtype="float32").backbone.dtype == torch.float32
    backbone(seed=1).bfloat16().save_pretrained(small.with_name("base"))
    with pytest.raises(ValueError, match="not those that"):
        AutoModel.from_pretrained(small, dtype="float32")


def test_a_base_under_a_relative_path_is_not_overwritten(small, monkeypatch):
    monkeypatch.chdir(small.parent)
    small.with_name("base").rename("moved")
    with pytest.raises(ValueError, match="holds this model's base"):
        AutoModel.from_pretrained(small, base_model_name_or_path="moved").save_pretrained("moved")


def test_a_checkpoint_that_needs_a_local_base_is_not_uploaded(small):
    with pytest.raises(ValueError, match="others cannot load"):
        upload(small, "someone/model")


@pytest.mark.parametrize("options", [{"bias": "all"}, {"init_lora_weights": "olora"}])
def test_lora_that_changes_a_quantized_base_is_refused(tmp_path, options):
    backbone(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = LatentForCausalLM.from_backbone(tmp_path, tokenizer(), quantization_config=quantization, device_map="cpu")
    with pytest.raises(ValueError, match="changes the base"):
        model.add_adapters(lora(**options))


def test_a_lora_variant_that_cannot_be_saved_is_refused():
    with pytest.raises(ValueError, match="velora_config cannot be saved"):
        latent_model().add_adapters(lora(velora_config={"num_groups": 2}))


def test_the_config_spells_out_the_pmps_options(tmp_path):
    latent_model(pmps_options={"epsilon": 0.1}).save_pretrained(tmp_path)
    options = json.loads((tmp_path / "config.json").read_text())["pmps_options"]
    assert (options["epsilon"], options["feat_dim"], options["num_prototypes"]) == (0.1, 128, 96)


def test_a_base_that_is_spread_over_devices_is_not_trained():
    model = latent_model()
    model.backbone.model.layers[1].to("meta")
    with pytest.raises(ValueError, match="spread over cpu, meta"):
        trainer_for(model)


def test_training_only_the_gates_leaves_a_bf16_base_in_bf16():
    model = LatentForCausalLM.from_backbone(backbone().bfloat16(), tokenizer(), num_latent_steps=0)
    trainer_for(model, answer_weight=0, teacher_weight=0).train()
    assert {weight.dtype for weight in model.backbone.parameters()} == {torch.bfloat16}
    assert model.exit_gates[0].gate_proj.weight.any()
