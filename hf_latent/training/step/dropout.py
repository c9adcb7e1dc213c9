"""Finding a backbone's dropout, wherever its family keeps it, and turning it off."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedModel


def dropout_rates(backbone: nn.Module) -> dict[tuple[nn.Module, str], float]:
    """The backbone's own rates, by the module and attribute that hold each. LoRA's are not among them."""
    rates: dict[tuple[nn.Module, str], float] = {}
    for name, module in backbone.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            rates[module, "p"] = module.p
        # Attention often keeps its rate as a number.
        rates |= {(module, k): v for k, v in vars(module).items() if k.endswith("dropout") and isinstance(v, float)}
    return rates


@contextmanager
def without_dropout(model: PreTrainedModel) -> Iterator[None]:
    """Training mode, whose kernels may differ from those of evaluation, but with nothing left to chance."""
    rates, was_training = dropout_rates(model.backbone), model.training
    model.train()
    for module in model.backbone.modules():
        module.training = not isinstance(module, nn.Dropout)
    for module, name in rates:
        setattr(module, name, 0.0)
    try:
        yield
    finally:
        for (module, name), rate in rates.items():
            setattr(module, name, rate)
        model.train(was_training)
