"""The loss terms. To add one: write a `LossTerm` in a file of its own, list it here, and give it a weight argument."""

from .base import LossTerm
from .coconut import Coconut
from .codi import CodiAnswer, CodiDistill
from .distill import Distill
from .exits import Decisiveness, Exit, Gate, Skip
from .halt import Halt
from .latent_exit import LatentExit
from .pmps import Pmps
from .sim_cot import SimCot
from .step_target import StepTarget
from .tokens import Answer, Teacher

TERMS: dict[str, type[LossTerm]] = {
    "answer": Answer,
    "teacher": Teacher,
    "distill": Distill,
    "pmps": Pmps,
    "step_target": StepTarget,
    "gate": Gate,
    "decisiveness": Decisiveness,
    "exit": Exit,
    "skip": Skip,
    "halt": Halt,
    "latent_exit": LatentExit,
    "codi_answer": CodiAnswer,
    "codi_distill": CodiDistill,
    "sim_cot": SimCot,
    "coconut": Coconut,
}

__all__ = ["TERMS", "LossTerm"]
