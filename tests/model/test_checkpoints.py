import ast
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

import hf_latent.model
from hf_latent import LatentForCausalLM

from ..helpers import (
    QUESTIONS,
    assert_close,
    backbone,
    generate,
    latent_model,
    logits_of,
    lora,
    run_outside,
    scramble,
    tokenizer,
    trainer_for,
    with_random_lora,
)

OUTSIDE = """
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

question, results = sys.argv[1], {}
for folder in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    messages = [{"role": "user", "content": question}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    prompts = [tokenizer(question).input_ids, chat.input_ids]
    outputs = []
    for auto in (AutoModel, AutoModelForCausalLM):
        model = auto.from_pretrained(folder, trust_remote_code=True)
        outputs.append(model.generate(**tokenizer(question, return_tensors="pt"))[0].tolist())
    model.save_pretrained(folder + "-again")
    pipe = pipeline("text-generation", folder + "-again", trust_remote_code=True)
    outputs += [pipe(given, return_tensors=True)[0]["generated_token_ids"] for given in (question, messages)]
    results[folder] = {"prompts": prompts, "outputs": outputs, "side": tokenizer.padding_side}
print(json.dumps(results))
"""


@pytest.fixture
def base(tmp_path):
    backbone().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def model(base):
    return with_random_lora(LatentForCausalLM.from_backbone(base, num_latent_steps=3))


@pytest.mark.slow
def test_both_forms_load_without_the_package_and_a_merged_one_without_peft(model, tmp_path):
    trainer = trainer_for(
        model, rows=[{"prompt": QUESTIONS[1], "steps": ["1", "2"], "completion": "3"}], max_new_tokens=5
    )
    trainer.train()
    prompt = trainer.train_dataset[0]["prompt_ids"]
    expected = {
        "prompts": [prompt] * 2,
        "outputs": [model.generate(torch.tensor([prompt]))[0].tolist()] * 4,
        "side": "left",
    }
    model.save_pretrained(tmp_path / "small", include_backbone=False)
    model.save_pretrained(tmp_path / "whole", include_backbone=True)
    model.merge_adapters().save_pretrained(tmp_path / "merged")
    assert run_outside(OUTSIDE, QUESTIONS[1], "small", "whole", cwd=tmp_path) == {"small": expected, "whole": expected}
    assert run_outside(OUTSIDE, QUESTIONS[1], "merged", cwd=tmp_path, blocked=("hf_latent", "peft")) == {
        "merged": expected
    }


RENAMED_INTERNALS = """
import importlib, pkgutil, torch
# Transformers would rename its own uses too, so its modules are imported first.
from transformers import AutoModel, LlamaForCausalLM
from transformers.generation import continuous_batching as engine

for found in pkgutil.iter_modules(engine.__path__):
    module = importlib.import_module(f"{engine.__name__}.{found.name}")
    vars(module).update({f"new_{name}": vars(module).pop(name) for name in dir(module) if name[:2] != "__"})
model = AutoModel.from_pretrained("out", trust_remote_code=True)
try:
    model.generate_batch([[3, 4]])
except ImportError as error:
    print(json.dumps([model.generate(torch.tensor([[3, 4]]), max_new_tokens=4).tolist(), str(error)]))
"""


@pytest.mark.slow
def test_a_checkpoint_generates_after_the_internals_of_continuous_batching_have_been_renamed(tmp_path):
    (model := latent_model()).save_pretrained(tmp_path / "out")
    tokens, error = run_outside(RENAMED_INTERNALS, cwd=tmp_path)
    assert tokens == model.generate(torch.tensor([[3, 4]]), max_new_tokens=4).tolist() and "use generate" in error


def test_the_shipped_code_imports_only_its_siblings_and_what_transformers_needs(model, tmp_path):
    model.save_pretrained(tmp_path / "out")
    shipped = {path.name for path in (tmp_path / "out").glob("*.py")}
    root = Path(hf_latent.model.__file__).parent
    assert shipped == {"_".join(path.relative_to(root).parts) for path in root.rglob("[!_]*.py")}
    allowed = {"torch", "transformers", "peft", "safetensors", "huggingface_hub", "filelock", *sys.stdlib_module_names}
    for node in (node for name in shipped for node in ast.walk(ast.parse((tmp_path / "out" / name).read_text()))):
        if isinstance(node, ast.ImportFrom):
            assert (
                node.level == 1 and f"{node.module}.py" in shipped
                if node.level
                else node.module.split(".")[0] in allowed
            )
        elif isinstance(node, ast.Import):
            assert node.names[0].name.split(".")[0] in allowed
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".py", ".json", ".jinja", ".safetensors"}
    assert not (tmp_path / "out/adapter_config.json").exists()


def test_the_shipped_code_refuses_an_old_transformers(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.9.2")
    source = Path(hf_latent.model.__file__).with_name("configuration_latent.py").read_text()
    with pytest.raises(ImportError, match=r"transformers 5\.27 or newer, but 5\.9\.2"):
        exec(source, {})


@pytest.mark.parametrize(
    ("whole", "name"),
    [
        (False, "exit_gates.1.gate_proj.bias"),
        (False, "pmps.prototypes.weight"),
        (False, "adapters.model.layers.0.mlp.up_proj.lora_B.default.weight"),
        (True, "backbone.model.layers.2.mlp.up_proj.weight"),
        (True, "backbone.lm_head.weight"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "misshapen", "renamed"])
def test_a_bad_weight_is_an_error_that_names_it(model, tmp_path, whole, name, fault):
    model.save_pretrained(tmp_path / "out", include_backbone=whole)
    weights = {key: value.clone() for key, value in load_file(tmp_path / "out/model.safetensors").items()}
    tensor = weights.pop(name)
    weights |= {"missing": {}, "misshapen": {name: torch.cat([tensor, tensor])}, "renamed": {name + "2": tensor}}[fault]
    save_file(weights, tmp_path / "out/model.safetensors")
    with pytest.raises(ValueError, match=name):
        AutoModel.from_pretrained(tmp_path / "out")


def test_a_truncated_file_is_refused_by_name(model, tmp_path):
    model.save_pretrained(tmp_path / "out")
    path = tmp_path / "out/model.safetensors"
    whole = path.read_bytes()
    for size in (-8, 20, 0):
        path.write_bytes(whole[:size])
        with pytest.raises(OSError, match="model.safetensors is truncated"):
            AutoModel.from_pretrained(tmp_path / "out")


def test_a_base_model_that_lacks_a_weight_is_refused(base):
    save_file(
        {k: v.clone() for k, v in load_file(base / "model.safetensors").items() if k != "model.norm.weight"},
        base / "model.safetensors",
    )
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight"):
        LatentForCausalLM.from_backbone(base)


def test_a_format_from_the_future_is_refused(model, tmp_path):
    model.save_pretrained(tmp_path / "out")
    path = tmp_path / "out/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 5}))
    with pytest.raises(ValueError, match="format_version 5"):
        AutoModel.from_pretrained(tmp_path / "out")


def test_the_small_form_is_refused_when_it_would_lose_a_change(model, tmp_path):
    model.backbone.model.norm.weight.data[0] += 1e-6
    with pytest.raises(ValueError, match="would lose"):
        model.save_pretrained(tmp_path / "out", include_backbone=False)
    with pytest.raises(ValueError, match="no name or path"):
        latent_model().save_pretrained(tmp_path / "out", include_backbone=False)


def test_a_model_that_was_changed_before_wrapping_cannot_take_the_small_form(base, tmp_path):
    bare = AutoModelForCausalLM.from_pretrained(base)
    LatentForCausalLM.from_backbone(bare).save_pretrained(tmp_path / "fine", include_backbone=False)
    scramble(bare.lm_head)
    with pytest.raises(ValueError, match="would lose"):
        LatentForCausalLM.from_backbone(bare).save_pretrained(tmp_path / "out", include_backbone=False)


def test_a_local_base_may_move_but_not_change(model, base, tmp_path):
    model.save_pretrained(tmp_path / "out", include_backbone=False)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(OSError, match="base_model_name_or_path"):
        AutoModel.from_pretrained(tmp_path / "out")
    assert_close(
        AutoModel.from_pretrained(tmp_path / "out", base_model_name_or_path=str(moved)).state_dict(),
        model.state_dict(),
        0,
    )
    backbone(seed=1).save_pretrained(base)
    with pytest.raises(ValueError, match="not those that"):
        AutoModel.from_pretrained(tmp_path / "out")


def test_saving_again_in_place_replaces_shards_and_keeps_the_loaded_model(model, tmp_path):
    model.save_pretrained(tmp_path / "out")
    loaded = AutoModel.from_pretrained(tmp_path / "out")
    scramble(loaded.thinker)
    expected = logits_of(generate(loaded))
    loaded.save_pretrained(tmp_path / "out", max_shard_size="200KB")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    assert_close(logits_of(generate(AutoModel.from_pretrained(tmp_path / "out"))), expected, 0)
    assert_close(logits_of(generate(loaded)), expected, 0)


def test_a_subclass_saves_this_librarys_code(tmp_path):
    class Mine(LatentForCausalLM):
        pass

    Mine.from_backbone(backbone(), tokenizer()).save_pretrained(tmp_path)
    assert (tmp_path / "modeling_latent.py").exists() and not (tmp_path / Path(__file__).name).exists()


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
    ids=str,
)
def test_other_kinds_of_lora_train_save_and_merge(base, tmp_path, options):
    model = LatentForCausalLM.from_backbone(base, num_latent_steps=2)
    trainer_for(model, peft_config=lora(**options)).train()
    model.save_pretrained(tmp_path / "out")
    expected, loaded = logits_of(generate(model)), AutoModel.from_pretrained(tmp_path / "out")
    assert_close(logits_of(generate(loaded)), expected)
    loaded.merge_adapters().save_pretrained(tmp_path / "merged")
    assert_close(logits_of(generate(AutoModel.from_pretrained(tmp_path / "merged"))), expected, 1e-3)


@pytest.mark.parametrize("whole", [False, True])
def test_a_device_map_with_offloaded_layers_changes_no_output(model, tmp_path, whole):
    scramble(model.exit_gates)
    model.save_pretrained(tmp_path / "out", include_backbone=whole)
    spread = {"device_map": "auto", "max_memory": {"cpu": "100KB"}, "offload_folder": tmp_path / "offload"}
    loaded = AutoModel.from_pretrained(tmp_path / "out", **spread)
    assert "disk" in loaded.hf_device_map.values()
    for mode in ("off", "skip", "verified"):
        assert_close(*(logits_of(generate(one, "4", early_exit=mode, exit_threshold=0.5)) for one in (loaded, model)))
    loaded.save_pretrained(tmp_path / "again", include_backbone=True)
    assert_close(AutoModel.from_pretrained(tmp_path / "again").state_dict(), model.state_dict(), 0)


def test_loading_options_reach_the_backbone_and_the_config(model, tmp_path):
    model.save_pretrained(tmp_path / "out")
    loaded = AutoModel.from_pretrained(
        tmp_path / "out", dtype=torch.bfloat16, attn_implementation="eager", early_exit="verified"
    )
    assert (loaded.dtype, loaded.thinker.start.dtype) == (torch.bfloat16, torch.float32)
    assert (loaded.backbone.config._attn_implementation, loaded.config.early_exit) == ("eager", "verified")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_4_bit_base_trains_saves_and_loads(tmp_path, device):
    backbone(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = LatentForCausalLM.from_backbone(
        tmp_path / "base", tokenizer(), quantization_config=quantization, device_map=device, num_latent_steps=2
    )
    trainer = trainer_for(
        model, tmp_path / "out", peft_config=lora(), max_steps=8, per_device_train_batch_size=8, use_cpu=device == "cpu"
    )
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[7]["loss/answer"] < trainer.state.log_history[0]["loss/answer"]
    loaded = AutoModel.from_pretrained(tmp_path / "out", device_map=device)
    assert loaded.backbone.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    assert_close(logits_of(generate(loaded)), logits_of(generate(model)), 1e-2)


def test_a_card_in_any_encoding_is_saved_again_byte_for_byte(model, tmp_path):
    model.save_pretrained(tmp_path / "first")
    (tmp_path / "first/README.md").write_bytes(card := "Größe\r\n".encode("cp1252"))
    AutoModel.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert (tmp_path / "second/README.md").read_bytes() == card


def test_the_former_name_of_dtype_is_refused_and_not_ignored(model, tmp_path):
    model.save_pretrained(tmp_path / "out")
    with pytest.raises(TypeError, match="pass dtype"):
        AutoModel.from_pretrained(tmp_path / "out", torch_dtype="bfloat16")
