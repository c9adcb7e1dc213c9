"""The baseline that writes its chain: `prompt | steps cue answer`. A row without one trains only its answer."""

from dataclasses import replace

import torch
from torch import Tensor

from ....evaluation.predicting import Prediction
from ....model import LatentConfig
from ...runtime.validation import Validation
from ...step.chains import collate_chains, read_chains
from ...step.method import Method
from ...step.sequences import IGNORED, Collator, Rows, run_sequence
from ...step.states import LatentStates, Update
from ...step.terms import Answer, Teacher


class ChainOnly(Method):
    name, terms = "chain_only", {"answer": Answer, "teacher": Teacher}

    @classmethod
    def has_trained(cls, config: LatentConfig) -> bool:
        return config.reasoning == "explicit"

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        batch = collate_chains(rows, collator, [row["prompt_ids"] for row in rows], feeds_all=True)
        labels, is_written = batch["teacher_labels"], torch.tensor([[collator.is_written(row)] for row in rows])
        return batch | {
            "teacher_labels": labels.where(is_written, IGNORED),
            "answer_labels": labels.where(~is_written, IGNORED),
        }

    def plan_update(self, update: Update) -> None:
        update.branches = ("answer", "teacher") if "student" in self.passes else ("teacher",)

    def run(self, states: LatentStates) -> LatentStates:
        branch = run_sequence(states, "teacher", states.model.embed(states.batch["teacher_ids"]))
        states.branches["answer"] = replace(branch, labels=states.batch["answer_labels"])
        if self.has_extra_terms:
            read_chains(states)
        return states

    def right_steps(self, validation: Validation, rows: Rows, predictions: list[Prediction]) -> list[bool]:
        return validation.written_steps(rows, [prediction.text for prediction in predictions])
