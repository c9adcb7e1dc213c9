"""No tensor waits for the garbage collector, which runs seldom and never because a GPU is full."""

import gc
from contextlib import contextmanager

import pytest
import torch
from transformers import TrainerCallback

from hf_latent import LatentGRPOConfig, LatentGRPOTrainer

from .helpers import generate, latent_model, lora, trainer_for, with_random_gates
from .readable.models import ROWS, new_model, random_model, with_exit
from .training.test_exit_trainer import exit_trainer


class Cycles(TrainerCallback):
    """`shapes` are those of the tensors that only reference cycles have kept since the first update, or `start`."""

    def start(self):
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)

    def stop(self):
        gc.collect()
        self.shapes = [tuple(one.shape) for one in gc.garbage if type(one) is torch.Tensor]
        gc.set_debug(0)
        gc.garbage.clear()

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (1, state.max_steps):
            (self.start if state.global_step == 1 else self.stop)()


@contextmanager
def no_cycles():
    cycles = Cycles()
    try:
        yield cycles
    finally:
        gc.set_debug(0)
    assert cycles.shapes == []


def grpo_trainer(folder):
    options = {"per_device_train_batch_size": 8, "max_steps": 3, "beta": 0.1, "latent_cost": 0.1, "use_cpu": True}
    return LatentGRPOTrainer(random_model(), None, LatentGRPOConfig(folder, save_strategy="no", **options), ROWS)


def supervised(model, **options):
    return lambda folder: trainer_for(model(), folder, peft_config=lora(), max_steps=3, **options)


TRAINERS = {
    "readable": supervised(lambda: new_model(latent_exits=True), latent_training="readable"),
    "checkpointed": supervised(new_model, latent_training="readable", gradient_checkpointing=True),
    "teacher-forced": supervised(latent_model, latent_training="teacher_forced", written_chain_interval=2),
    "unrolled": supervised(lambda: latent_model(latent_exits=True), latent_training="unrolled", skip_weight=1),
    "chain only": supervised(lambda: latent_model(num_latent_steps=0)),
    "answer only": supervised(lambda: latent_model(num_latent_steps=0), teacher_weight=0),
    "GRPO": grpo_trainer,
    "exits": lambda folder: exit_trainer(latent_model(), folder, max_steps=3, max_new_tokens=4),
}


@pytest.mark.parametrize("kind", TRAINERS)
def test_an_update_frees_its_tensors_when_it_ends(kind, tmp_path):
    trainer = TRAINERS[kind](tmp_path)
    with no_cycles() as cycles:
        trainer.add_callback(cycles)
        trainer.train()


@pytest.mark.parametrize(
    ("is_readable", "options"),
    [
        (True, {}),
        (True, {"latent_exit_threshold": 0.5}),
        (True, {"prompt_lookup_num_tokens": 3}),
        (False, {}),
        (False, {"reasoning": "explicit"}),
        (False, {"reasoning": "auto", "min_confidence": 0.5}),
        (False, {"early_exit": "skip"}),
        (False, {"early_exit": "verified"}),
        (False, {"num_beams": 2}),
    ],
    ids=str,
)
def test_an_answer_frees_its_cache_when_it_ends(is_readable, options):
    model = with_exit() if is_readable else with_random_gates("llama")
    generate(model, **options)
    with no_cycles() as cycles:
        cycles.start()
        generate(model, **options)
        cycles.stop()
