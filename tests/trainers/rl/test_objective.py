import math

import numpy as np
import pytest
import torch

from atmem_trainers.data.samples import Sample, TokenRole
from atmem_trainers.errors import TrainingError
from atmem_trainers.rl.config import ObjectiveConfig
from atmem_trainers.rl.objective import ClippedObjective, Experience


def create_experience(roles, advantage, memory_on=True):
    sample = Sample(np.arange(1 + len(roles)) + 9, np.array([0, *roles], np.uint8), (), 1)
    return Experience(sample, [-2.0] * len(roles), advantage, memory_on)


def compute_gradient(objective, indices, logprobs):
    logprobs = torch.tensor(logprobs, requires_grad=True)
    objective(indices, logprobs).backward()
    return logprobs.grad.tolist()


def test_ratio_is_clipped_only_in_the_direction_of_the_advantage():
    objective = ClippedObjective(
        [
            create_experience([TokenRole.ACTION] * 3, 2),
            create_experience([TokenRole.ACTION] * 3, -1),
        ],
        ObjectiveConfig(),
    )
    logprobs = [-2 + math.log(ratio) for ratio in (0.5, 1.1, 1.5)] * 2
    assert compute_gradient(objective, [1, 0], logprobs) == pytest.approx(
        [0, 1.1, 1.5, -1, -2.2, 0]
    )
    assert objective.get_metric_sums()["clipped"] == 4


def test_kl_gradient_points_to_the_reference():
    steps, reference = [create_experience([TokenRole.ACTION] * 2, 0)], [torch.tensor([-2.0, -1.0])]
    objective = ClippedObjective(steps, ObjectiveConfig(kl=0.5), reference)
    assert compute_gradient(objective, [0], [-2.0, -2.0]) == pytest.approx([0, 0.5 * (1 - math.e)])


def test_a_masked_token_has_no_gradient_however_far_it_has_moved():
    steps = [create_experience([TokenRole.MEMORY, TokenRole.REASONING], 1, memory_on=False)]
    objective = ClippedObjective(steps, ObjectiveConfig(kl=1), [torch.tensor([0.0, -2.0])])
    assert compute_gradient(objective, [0], [-500.0, -2.0]) == [0, -1]


def test_an_all_zero_mask_is_an_error(make_learner, text_model_directory):
    masked = create_experience([TokenRole.MEMORY], 1, memory_on=False)
    objective = ClippedObjective([masked], ObjectiveConfig())
    with pytest.raises(TrainingError, match="train nothing"):
        make_learner(text_model_directory).step([masked.sample], objective, objective.token_count)
