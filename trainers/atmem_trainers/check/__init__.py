"""`train check`, which measures the accuracy, speed and memory use of training on a machine."""

from atmem_trainers.check.report import run_check

__all__ = ["run_check"]
