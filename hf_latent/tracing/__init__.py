"""Writing reasoning traces for rows that have none: sample a teacher, keep the short right ones, and save them."""

from .endpoint import EndpointTeacher
from .local import LocalTeacher
from .replies import Sampling
from .writing import write_traces

__all__ = ["EndpointTeacher", "LocalTeacher", "Sampling", "write_traces"]
