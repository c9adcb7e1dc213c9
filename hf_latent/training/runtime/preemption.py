"""SIGTERM, which is how clusters preempt a job: save at the end of the next update, and stop.

This is Trainer's just-in-time checkpoint, with three changes. It listens only while training runs. It saves only
between updates, so that the run resumes exactly. And every rank saves if any rank was signalled.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_jit_checkpoint import CheckpointManager


def outlive_sigterm(initialize: Any, worker_id: int) -> None:
    """A cluster signals the data loader's workers too, and the trainer needs them until it has saved.

    So a worker obeys only its parent, which ends it so at exit. PyTorch ends one whose parent is gone.
    """
    parent = os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=listen, daemon=True).start()
    if initialize is not None:
        initialize(worker_id)


class SaveOnSigterm(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.manager, self.has_saved = CheckpointManager(trainer), False

    def request(self, *_: Any) -> None:
        self.manager.is_checkpoint_requested = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if any(gather_object([self.manager.is_checkpoint_requested])):
            self.manager.execute_jit_checkpoint()
            self.has_saved = control.should_training_stop = True
            control.should_save = control.should_evaluate = False
            if not args.enable_jit_checkpoint:
                # As without this handler, the program must not go on to publish a half-trained model.
                raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def saving_on_sigterm(trainer: Trainer) -> Iterator[SaveOnSigterm]:
    """Unless `enable_jit_checkpoint` is true, a handler that the program has installed itself is left in charge."""
    callback, wanted, before = (
        SaveOnSigterm(trainer),
        trainer.args.enable_jit_checkpoint,
        signal.getsignal(signal.SIGTERM),
    )
    listens = before == signal.SIG_DFL if wanted is None else wanted
    listens = listens and threading.current_thread() is threading.main_thread()
    trainer.add_callback(callback)
    if listens:
        signal.signal(signal.SIGTERM, callback.request)
    try:
        yield callback
    finally:
        trainer.remove_callback(callback)
        if listens:
            signal.signal(signal.SIGTERM, before)
