"""The baseline that answers at once: `prompt | cue | answer`."""

from torch import Tensor

from ....model import LatentConfig
from ...step.method import Method
from ...step.sequences import Collator, Rows, run_sequence
from ...step.states import LatentStates, Update
from ...step.terms import Answer


class AnswerOnly(Method):
    name, terms = "answer_only", {"answer": Answer}

    @classmethod
    def has_trained(cls, config: LatentConfig) -> bool:
        return config.reasoning != "explicit" and config.cue is None

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        contexts = [row["prompt_ids"] + collator.encoder.layout.slots() for row in rows]
        return collator.sequences("answer", contexts, [[*row["answer_ids"], collator.eos_id] for row in rows])

    def plan_update(self, update: Update) -> None:
        update.branches = ("answer",)

    def run(self, states: LatentStates) -> LatentStates:
        run_sequence(states, "answer", states.model.embed(states.batch["answer_ids"]))
        return states
