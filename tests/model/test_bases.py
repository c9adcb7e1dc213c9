"""A small checkpoint is only right on the base that it was trained on."""

import json

import pytest
import torch
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    Mistral3Config,
    Mistral3ForConditionalGeneration,
)

from hf_latent import LatentForCausalLM
from hf_latent.model.checkpoint.upload import upload

from ..helpers import (
    assert_close,
    backbone,
    generate,
    latent_model,
    logits_of,
    lora,
    loss_and_gradients,
    tokenizer,
    trainer_for,
    uneven_rows,
    with_random_lora,
)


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


def test_a_multimodal_model_works_by_name_in_the_small_form_with_adapters_on_its_text_side_only(tmp_path):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = Mistral3Config(
        text_config=backbone("mistral").config.to_dict(), vision_config=vision | {"num_attention_heads": 2}
    )
    Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    model = with_random_lora(LatentForCausalLM.from_backbone(tmp_path / "base", tokenizer()))
    model.save_pretrained(tmp_path / "small", include_backbone=False)
    assert_close(logits_of(generate(AutoModel.from_pretrained(tmp_path / "small"))), logits_of(generate(model)), 0)
    assert {"language_model" in name for name, _ in model.named_parameters() if "lora_" in name} == {True}


def swap_rows(base):
    rows = base.get_input_embeddings().weight.data
    rows[[5, 6]] = rows[[6, 5]]


def swap_layers(base):
    base.model.layers = torch.nn.ModuleList(base.model.layers[::-1])


@pytest.mark.parametrize("reorder", [swap_rows, swap_layers])
def test_a_base_whose_weights_were_only_reordered_is_refused(small, reorder):
    reorder(base := backbone().bfloat16())
    base.save_pretrained(small.with_name("base"))
    with pytest.raises(ValueError, match="not those that"):
        AutoModel.from_pretrained(small)


def test_the_small_form_is_refused_after_the_backbone_was_reordered(small):
    swap_rows((model := AutoModel.from_pretrained(small)).backbone)
    with pytest.raises(ValueError, match="would lose that"):
        model.save_pretrained(small, include_backbone=False)


def test_the_self_contained_form_does_not_hold_the_local_bases_path(tmp_path):
    backbone().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    trainer = trainer_for(str(tmp_path / "base"), tmp_path / "out", peft_config=lora())
    trainer.save_model()
    assert [file.name for file in (tmp_path / "out").iterdir() if str(tmp_path).encode() in file.read_bytes()] == []


@pytest.mark.slow
def test_a_4bit_base_keeps_its_logits_and_gradients_on_a_cpu_where_bitsandbytes_would_repack_it(tmp_path, monkeypatch):
    backbone(hidden_size=128, intermediate_size=256, initializer_range=0.1).save_pretrained(tmp_path)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options, ids, results = {"quantization_config": quantization, "device_map": "cpu"}, torch.arange(5, 15)[None], []
    for repacks in (False, True):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda repacks=repacks: repacks)
        torch.manual_seed(0)
        model = LatentForCausalLM.from_backbone(tmp_path, tokenizer(), **options).eval()
        with torch.no_grad():
            stock = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
            expected = results[0][0] if repacks else stock(ids).logits
            assert_close(model(ids).logits, expected)
        trainer = trainer_for(model, peft_config=lora())
        trainer.evaluate(uneven_rows(3))
        results.append((expected, loss_and_gradients(trainer)))
    assert_close(*results)
    stock.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ValueError, match="has repacked"):
        LatentForCausalLM.from_backbone(stock)


def test_attention_that_runs_only_on_a_gpu_loads_on_the_cpu_and_stays_chosen(tmp_path):
    def gpu_only(*args, **kwargs):
        raise NotImplementedError("this kernel needs a GPU")

    AttentionInterface.register("gpu_only", gpu_only)
    latent_model().save_pretrained(tmp_path)
    model = trainer_for(AutoModel.from_pretrained(tmp_path, attn_implementation="gpu_only")).model
    with pytest.raises(NotImplementedError, match="needs a GPU"):
        model(torch.tensor([[3, 4]]))
