import copy
import signal

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

from hf_latent import LatentForCausalLM
from hf_latent.cli import main
from hf_latent.hub.exporting import export, new_folder

from ..helpers import (
    assert_close,
    backbone,
    encode,
    generate,
    logits_of,
    lora,
    tokenizer,
    trainer_for,
    with_random_lora,
)


def save_base(folder, family="llama"):
    backbone(family).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def test_export_writes_a_self_contained_form_and_a_plain_backbone(tmp_path, capsys):
    model = with_random_lora(LatentForCausalLM.from_backbone(save_base(tmp_path / "base")))
    model.save_pretrained(small := str(tmp_path / "small"), include_backbone=False)
    assert (
        main(["export", small, str(tmp_path / "whole")])
        == main(["export", small, str(tmp_path / "plain"), "--form", "backbone"])
        == 0
    )
    assert "can only reason explicitly" in capsys.readouterr().out
    assert main(["export", small, str(tmp_path / "whole")]) == 1
    (tmp_path / "base").rename(tmp_path / "gone")
    whole, plain = (
        AutoModel.from_pretrained(tmp_path / "whole"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "plain"),
    )
    assert whole.config.adapter_config is None and type(plain).__name__ == "LlamaForCausalLM"
    assert_close(logits_of(generate(whole)), logits_of(generate(model)), 1e-3)
    assert_close(plain(**encode(model)).logits, model(**encode(model)).logits, 1e-3)


def test_an_export_gets_its_own_card_unless_the_card_was_edited(tmp_path):
    trainer = trainer_for(
        LatentForCausalLM.from_backbone(save_base(tmp_path / "base")), tmp_path / "run", peft_config=lora()
    )
    trainer.train()
    trainer.save_model()
    assert "need `peft`" in (tmp_path / "run/README.md").read_text()
    export(str(tmp_path / "run"), tmp_path / "whole")
    card = (tmp_path / "whole/README.md").read_text()
    assert 'repo = "whole"' in card and "loss/chunk" in card and "need `peft`" not in card
    (tmp_path / "run/README.md").write_text("Mine")
    export(str(tmp_path / "run"), tmp_path / "again")
    assert (tmp_path / "again/README.md").read_text() == "Mine"


class Codi(nn.Module):
    """A model in the released layout, which answers by CODI's description."""

    def __init__(self, base):
        super().__init__()
        self.vocabulary = base.config.vocab_size
        base.resize_token_embeddings(self.vocabulary + 3, mean_resizing=False)
        self.codi = get_peft_model(
            base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
        )
        self.prj = nn.Sequential(nn.Dropout(0.0), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
        self.prj.add_module("ln", nn.LayerNorm(32))
        self.decoder = nn.Linear(2, 2)

    def first_logits(self, prompt, cue):
        embed = self.codi.get_input_embeddings()
        embeds = embed(torch.tensor([[*prompt, self.vocabulary + 1]]))
        for _ in range(6):
            state = self.codi(inputs_embeds=embeds, output_hidden_states=True).hidden_states[-1][:, -1:]
            embeds = torch.cat([embeds, self.prj(state)], dim=1)
        embeds = torch.cat([embeds, embed(torch.tensor([[self.vocabulary + 2, *cue]]))], dim=1)
        return self.codi(inputs_embeds=embeds).logits[0, -1, : self.vocabulary]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("release", ["CODI", "SIM-CoT"])
def test_a_checkpoint_in_codis_layout_answers_as_it_did(tmp_path, family, release):
    base, source, theirs = save_base(tmp_path / "base", family), tmp_path / "theirs", Codi(backbone(family)).eval()
    source.mkdir()
    if release == "CODI":
        torch.save(theirs.state_dict(), source / "pytorch_model.bin")
    else:
        save_torch_state_dict(copy.deepcopy(theirs).state_dict(), source, max_shard_size="100KB")
        (source / "config.json").touch()
    assert main(["export", str(source), str(tmp_path / "ours"), "--from", "codi", "--base", base]) == 0
    ours = AutoModel.from_pretrained(tmp_path / "ours")
    expected = theirs.first_logits(
        tokenizer()("3 + 5 ?").input_ids, tokenizer()("The answer is:", add_special_tokens=False).input_ids
    )
    assert_close(generate(ours, "3 + 5 ?").logits[0][0], expected, 1e-3)


def test_the_wrong_base_and_a_file_with_more_than_tensors_are_refused(tmp_path, capsys):
    path, base = tmp_path / "pytorch_model.bin", save_base(tmp_path / "base")
    for content, message in (
        (Codi(backbone("gpt2")).state_dict(), "check --base"),
        ({"codi": nn.ReLU()}, "more than tensors"),
    ):
        torch.save(content, path)
        assert main(["export", str(path), str(tmp_path / "ours"), "--from", "codi", "--base", base]) == 1
        assert message in capsys.readouterr().err


def test_export_does_not_round_the_adapters_of_a_bf16_base_away(tmp_path):
    model = with_random_lora(LatentForCausalLM.from_backbone(backbone().bfloat16(), tokenizer()))
    model.save_pretrained(tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "whole")]) == 0
    layer, merged = model.backbone.model.layers[0].mlp.up_proj, AutoModel.from_pretrained(tmp_path / "whole")
    expected = layer.base_layer.weight.float() + layer.get_delta_weight("default")
    assert_close(merged.backbone.model.layers[0].mlp.up_proj.weight, expected, 1e-6)
    with pytest.warns(UserWarning, match="rounds small updates"):
        model.merge_adapters()


def test_an_export_that_is_killed_leaves_nothing_and_spares_one_that_is_under_way(tmp_path):
    (left := tmp_path / ".export-killed").mkdir()
    (left / "hf_latent.lock").touch()
    with pytest.raises(SystemExit), new_folder(tmp_path / "slow") as slow:
        with new_folder(tmp_path / "quick"):
            assert slow.exists() and not left.exists()
        signal.raise_signal(signal.SIGTERM)
    assert [path.name for path in tmp_path.iterdir()] == ["quick"]
