"""One short run of GRPO, whose groups span micro-batches and ranks. Its arguments are a checkpoint and a folder."""

import os
import sys

from hf_latent import LatentGRPOTrainer

from ...helpers import lora
from ...readable.test_grpo import QUESTIONS, by_ids, config


class Mastering(LatentGRPOTrainer):
    def _rewards(self, rows, replies):
        """Every reply to a short question gets the best reward, also one that happens to be cut off."""
        values = super()._rewards(rows, replies)
        return [7 if len(row["prompt"]) < 8 else value for row, value in zip(rows, values, strict=True)]


def run(checkpoint, folder, processes):
    batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4 // processes}
    args = config(folder, beta=0.1, latent_cost=0.1, optim="sgd", learning_rate=0.05, **batches)
    trainer = Mastering(checkpoint, by_ids, args, QUESTIONS, QUESTIONS[:3], peft_config=lora())
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    run(*sys.argv[1:], int(os.environ["WORLD_SIZE"]))
