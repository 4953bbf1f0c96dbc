"""The exception that the trainers raise. This module imports without any extra."""

from atmem_sdk import AtmemError


class TrainingError(AtmemError):
    """Training cannot start or continue. The message names the cause."""
