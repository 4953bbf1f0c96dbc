import numpy as np

from atmem_trainers.check import run_check
from atmem_trainers.config import ModelConfig
from atmem_trainers.data.samples import Sample


def test_check_fails_when_images_have_linear_positions(monkeypatch):
    linear_positions = property(lambda sample: np.tile(np.arange(len(sample)), (3, 1)))
    monkeypatch.setattr(Sample, "positions", linear_positions)
    assert not run_check(ModelConfig(name="tiny-vl"), ["equivalence"], 1)["passed"]


def test_packed_bfloat16_error_is_within_tolerance():
    assert run_check(ModelConfig(name="tiny-vl", dtype="bfloat16"), ["equivalence"], 1)["passed"]
