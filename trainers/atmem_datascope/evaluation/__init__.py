"""Evaluation of a policy under several conditions, on the same tasks and seeds."""

from atmem_datascope.evaluation.plan import Condition, Rival, build_condition, suite
from atmem_datascope.evaluation.runner import evaluate
from atmem_datascope.evaluation.summary import EvaluationSummary

__all__ = ["Condition", "EvaluationSummary", "Rival", "build_condition", "evaluate", "suite"]
