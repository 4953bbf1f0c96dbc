"""Synthesis and storage of verified episodes for SFT. This package does not need torch."""

from atmem_trainers.synthesis.dataset import Dataset
from atmem_trainers.synthesis.demonstration import Demonstration, Example
from atmem_trainers.synthesis.pipeline import synthesize
from atmem_trainers.synthesis.teachers import Teacher, from_policy, grounded, reference, scripted

__all__ = [
    "Dataset",
    "Demonstration",
    "Example",
    "Teacher",
    "from_policy",
    "grounded",
    "reference",
    "scripted",
    "synthesize",
]
