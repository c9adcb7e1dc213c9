import copy

import torch

from hf_latent.training.runtime.muon import MuonWithAdamW

from ..helpers import latent_model


def test_the_updates_are_those_of_torchs_muon_and_adamw():
    model = latent_model()
    start, reference = copy.deepcopy(model), copy.deepcopy(model)
    ours = MuonWithAdamW(model, lr=0.01, weight_decay=0.5, betas=(0.9, 0.98), eps=1e-8)
    twin = dict(zip(model.parameters(), reference.parameters(), strict=True))
    matrices, rest = ([twin[weight] for weight in group["params"]] for group in ours.param_groups)
    assert len({weight.shape for weight in matrices}) > 2
    assert any(weight is reference.get_input_embeddings().weight for weight in rest)
    theirs = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, weight_decay=0.0, betas=(0.9, 0.98)),
    ]
    for _ in range(3):
        for weight, other in twin.items():
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for (weight, other), before in zip(twin.items(), start.parameters(), strict=True):
        # torch's own rounds to bf16.
        assert (weight - other).norm() < 0.03 * (other - before).norm()
