"""The optimizer's settings, where the user gave none."""

import math

from ..arguments import LatentTrainingArguments
from ..step.method import RunRequest

# Training every weight keeps Transformers' optimizer, rate and dropout.
STOCK = {"learning_rate": 5e-5, "warmup_steps": 0, "adam_beta2": 0.999, "use_muon": False, "disable_dropout": False}
LORA = {"warmup_steps": 0.03, "adam_beta2": 0.98, "disable_dropout": True}
# The rates are for models up to this width. A wider one gets them in inverse proportion, as its layers sum more terms.
TUNED_WIDTH = 768
MUON_RATE, ADAMW_RATE = 1.5e-3, 1e-3
LORA_RANK, LORA_ALPHA = 32, 32
# On a trained model, a run with fewer updates gets a rate that is lower in proportion.
UPDATES_TO_SETTLE = 1000


def optimizer_defaults(
    hidden_size: int, args: LatentTrainingArguments, request: RunRequest, rate_share: float
) -> dict[str, float]:
    if not request.uses_lora:
        return STOCK
    use_muon = request.can_use_muon and not args.chooses_optimizer if args.use_muon is None else args.use_muon
    rate = rate_share * (MUON_RATE if use_muon else ADAMW_RATE) * min(1, TUNED_WIDTH / hidden_size)
    return LORA | {"use_muon": use_muon, "learning_rate": rate}


def rate_for_more_training(rate: float, args: LatentTrainingArguments, request: RunRequest) -> float:
    """Muon and Adam take steps of full size however little is left to learn, and a short run cannot settle again."""
    updates: float = args.max_steps
    if updates <= 0 and hasattr(request.examples, "__len__"):
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        updates = args.num_train_epochs * math.ceil(len(request.examples) / batch)
    return rate * min(1, max(updates, 1) / UPDATES_TO_SETTLE)
