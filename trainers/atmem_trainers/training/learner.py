"""The optimizer step, on one device or sharded over several with FSDP2.

Forward and backward passes run in the model's dtype. Gradient accumulation and weight updates use
float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from atmem_trainers import distributed
from atmem_trainers.config import OptimizerConfig
from atmem_trainers.data.samples import Sample
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.modeling.quantization import find_quantized_layers
from atmem_trainers.training.flops import ComputeStats, FlopCounter
from atmem_trainers.training.weights import (
    WeightExporter,
    compute_model_fingerprint,
    gather_full_tensor,
)

LossFunction = Callable[[list[int], Tensor], Tensor]


@dataclass(frozen=True)
class StepReport:
    """The result of a step. `loss` and `grad_norm` are global, and `compute_stats` is per rank."""

    loss: float
    grad_norm: float
    learning_rate: float
    compute_stats: ComputeStats


class Learner:
    """Trains a model with AdamW. Every process must call each method, in the same order."""

    def __init__(self, model: PolicyModel, optimizer: OptimizerConfig, total_steps: int) -> None:
        if not model.adapter_config and any(find_quantized_layers(model)):
            raise TrainingError(
                f"{model.config.name} is loaded with 4-bit weights, which cannot be trained. "
                "Set model.lora."
            )
        self.model = model
        self.base_fingerprint = compute_model_fingerprint(model)
        self.step_count = 0
        self._config = optimizer
        self._total_steps = total_steps
        self._flop_counter = FlopCounter(model)
        if distributed.get_world_size() > 1:
            _shard_model(model)
        self._trainable_weights = {
            name: parameter
            for name, parameter in model.network.named_parameters()
            if parameter.requires_grad
        }
        self.master_weights = {
            name: _create_master_weight(weight) for name, weight in self._trainable_weights.items()
        }
        self.weights = WeightExporter(model, self.master_weights)
        matrices = [weight for weight in self.master_weights.values() if weight.ndim > 1]
        vectors = [weight for weight in self.master_weights.values() if weight.ndim <= 1]
        parameter_groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": vectors, "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(
            parameter_groups,
            betas=optimizer.betas,
            weight_decay=optimizer.weight_decay,
            fused=True,
        )

    def step(
        self,
        samples: Sequence[Sample],
        loss_function: LossFunction,
        loss_weight: float,
        *,
        temperature: float = 1.0,
        banned_ids: Sequence[int] = (),
    ) -> StepReport:
        """Take one optimizer step on the summed loss, divided by the total `loss_weight`.

        Args:
            samples: This rank's samples. Ranks may have different numbers of samples, or none.
            loss_function: Receives the indices of a pack's samples and the concatenated logprobs of
                their reply tokens, and returns the pack's summed loss.
            loss_weight: This rank's term of the divisor, usually its count of trained tokens.
            temperature: The divisor of the logits.
            banned_ids: The tokens that are excluded from the softmax.

        Raises:
            TrainingError: The total weight is zero, or the loss or the gradient is not finite.
        """
        mean_loss, compute_stats = self.backward(
            samples, loss_function, loss_weight, temperature=temperature, banned_ids=banned_ids
        )
        grad_norm = nn.utils.clip_grad_norm_(
            self.master_weights.values(), self._config.max_grad_norm
        )
        report = StepReport(
            mean_loss,
            float(gather_full_tensor(grad_norm)),
            self._compute_learning_rate(),
            compute_stats,
        )
        if not math.isfinite(report.loss + report.grad_norm):
            raise TrainingError(
                f"Step {self.step_count + 1} gave a loss of {mean_loss} and a gradient norm of "
                f"{report.grad_norm}, so it was not applied. Lower the learning rate."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = report.learning_rate
        self.optimizer.step()
        self.sync_model_weights()
        self.step_count += 1
        return report

    def backward(
        self,
        samples: Sequence[Sample],
        loss_function: LossFunction,
        loss_weight: float,
        *,
        temperature: float = 1.0,
        banned_ids: Sequence[int] = (),
    ) -> tuple[float, ComputeStats]:
        """Accumulate the gradients in `master_weights`, and return the mean loss and its cost.

        This is the first half of `step`, and takes the same arguments.
        """
        total_weight = distributed.sum_over_ranks(loss_weight)
        if total_weight <= 0:
            raise TrainingError(
                "No token of this step has a loss, so the step would train nothing."
            )
        self.optimizer.zero_grad(set_to_none=False)
        compute_stats = ComputeStats(flops=-self.model.vision_cache.flops)
        loss_sum = torch.zeros((), device=self.model.device)
        for pack, logprobs in self.model.iter_forward_passes(samples, temperature, banned_ids):
            pack_loss = loss_function(pack.indices, logprobs) / total_weight
            # FSDP averages gradients over processes, but the sum is required.
            (pack_loss * distributed.get_world_size()).backward()
            loss_sum += pack_loss.detach()
            self._flop_counter.count_pack(compute_stats, pack)
        compute_stats.flops += self.model.vision_cache.flops
        return distributed.sum_over_ranks(float(loss_sum)), compute_stats

    @torch.no_grad()
    def sync_model_weights(self) -> None:
        """Copy the master weights into a model of another dtype. FSDP does this itself."""
        if self.model.dtype != torch.float32 and distributed.get_world_size() == 1:
            torch._foreach_copy_(
                list(self._trainable_weights.values()), list(self.master_weights.values())
            )

    def _compute_learning_rate(self) -> float:
        warmup_steps = round(self._config.warmup * self._total_steps)
        if self.step_count < warmup_steps:
            return self._config.learning_rate * (self.step_count + 1) / warmup_steps
        if self._config.schedule == "constant":
            return self._config.learning_rate
        progress = min(
            1, (self.step_count - warmup_steps) / max(1, self._total_steps - warmup_steps)
        )
        return self._config.learning_rate * (1 + math.cos(math.pi * progress)) / 2


def _shard_model(model: PolicyModel) -> None:
    """Shard all but the vision encoder, which each rank runs on different screenshots."""
    shard = partial(
        fully_shard,
        mesh=init_device_mesh(model.device.type, (distributed.get_world_size(),)),
        mp_policy=MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False),
    )
    replicated_weights = set(model.parameters()) - set(model.language_modules.parameters())
    for module in [*model.layers, model]:
        for weight in module.parameters():
            if weight.requires_grad and not isinstance(weight, DTensor):
                weight.data = weight.data.float()
        shard(module, ignored_params=replicated_weights)


def _create_master_weight(weight: nn.Parameter) -> nn.Parameter:
    """Return a float32 weight that accumulates the gradients of `weight`. It may be `weight`."""
    master = weight if weight.dtype == torch.float32 else nn.Parameter(weight.detach().float())
    # Allocate it now, so that the free memory in a forward pass is available for activations.
    master.grad = gradient = torch.zeros_like(master)

    def accumulate_gradient(weight: Tensor) -> None:
        gradient.add_(weight.grad)  # type: ignore[arg-type]
        weight.grad = None

    if master is not weight:
        weight.register_post_accumulate_grad_hook(accumulate_gradient)
    return master
