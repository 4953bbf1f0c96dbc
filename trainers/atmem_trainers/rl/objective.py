"""The clipped policy-gradient loss over the sampled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from atmem_trainers.data.samples import Sample, TokenRole
from atmem_trainers.rl.config import ObjectiveConfig


@dataclass(frozen=True)
class Experience:
    """One step, with its reply's logprobs at sampling time and its episode's advantage."""

    sample: Sample
    logprobs: Sequence[float]
    advantage: float
    memory_on: bool

    @property
    def loss_mask(self) -> np.typing.NDArray[np.bool_]:
        """Which reply tokens have a loss. With memory off, memory tokens had no effect."""
        return (self.sample.reply_roles != TokenRole.MEMORY) | self.memory_on  # type: ignore[no-any-return]


class ClippedObjective:
    """The loss of one update, summed over a pack. `token_count` is the number of trained tokens.

    Every token has the same weight. Averaging within a reply or an episode would reduce the penalty
    on long ones, which are the ones that write memory.
    """

    def __init__(
        self,
        experiences: Sequence[Experience],
        config: ObjectiveConfig,
        reference_logprobs: Sequence[Tensor] | None = None,
    ) -> None:
        self._config = config
        self._columns = []
        for index, experience in enumerate(experiences):
            sampled_logprobs = torch.tensor(experience.logprobs)
            loss_mask = torch.from_numpy(experience.loss_mask).float()
            reference_row = (
                sampled_logprobs if reference_logprobs is None else reference_logprobs[index]
            )
            self._columns.append(
                torch.stack(
                    [loss_mask, loss_mask * experience.advantage, sampled_logprobs, reference_row]
                )
            )
        self.token_count = sum(int(experience.loss_mask.sum()) for experience in experiences)
        self._metric_sums: list[Tensor] = []

    def __call__(self, indices: list[int], logprobs: Tensor) -> Tensor:
        columns = torch.hstack([self._columns[index] for index in indices])
        loss_mask, advantage, sampled_logprobs, reference_logprobs = columns.to(
            logprobs.device, non_blocking=True
        )
        # Masked before `exp`, since an overflow times zero is NaN.
        log_ratio, reference_log_ratio = (
            (logprobs - sampled_logprobs) * loss_mask,
            (reference_logprobs - logprobs) * loss_mask,
        )
        ratio, clip = log_ratio.exp(), self._config.clip
        clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
        loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage).sum()
        divergence = (reference_log_ratio.exp() - reference_log_ratio - 1).sum()
        self._metric_sums.append(
            torch.stack(
                [log_ratio.abs().sum(), (ratio != clipped_ratio).sum(), divergence]
            ).detach()
        )
        return loss + self._config.kl * divergence if self._config.kl else loss

    def get_metric_sums(self) -> dict[str, float]:
        """Return the absolute log ratio, the clipped count and the KL, summed over all calls."""
        totals = torch.stack(self._metric_sums).sum(0).tolist() if self._metric_sums else [0.0] * 3
        return dict(zip(("drift", "clipped", "kl"), totals, strict=True), trained=self.token_count)
