"""Counts of the tokens and floating-point operations of training passes."""

from dataclasses import dataclass

from torch import Tensor

from atmem_trainers.data.prefix_tree import SamplePack
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.modeling.quantization import find_quantized_layers


@dataclass
class ComputeStats:
    """The cost of a training step.

    Attributes:
        token_count: The number of tokens computed.
        flat_token_count: The number that would be computed without prefix sharing.
        flops: The floating-point operations, excluding recomputation.
    """

    token_count: int = 0
    flat_token_count: int = 0
    flops: int = 0


class FlopCounter:
    """Counts 2 operations per weight and token forward, 2 backward, and 2 more if trained."""

    def __init__(self, model: PolicyModel) -> None:
        def count_flops(weights: list[Tensor]) -> int:
            return sum(
                weight.numel() * (6 if weight.requires_grad else 4)
                for weight in weights
                if weight.ndim == 2
            )

        text_config = model.text_config
        head_count = getattr(text_config, "num_attention_heads", 0)
        attention_width = head_count * (
            getattr(text_config, "head_dim", None) or text_config.hidden_size // max(head_count, 1)
        )
        self._flops_per_token = count_flops(
            [weight for layer in model.layers for weight in layer.parameters()]
        )
        quantized = (layer for _, layer in find_quantized_layers(model))
        self._flops_per_token += 4 * sum(
            layer.in_features * layer.out_features for layer in quantized
        )
        self._flops_per_prediction = count_flops([model.network.get_output_embeddings().weight])
        self._flops_per_pair = 12 * attention_width * len(model.layers)

    def count_pack(self, stats: ComputeStats, pack: SamplePack) -> None:
        """Add the forward and backward pass of `pack` to `stats`. Masked pairs are not counted."""
        for branch in (
            branch for part in (*pack.shared_prefixes, pack) for branch in part.branches
        ):
            pair_count = len(branch) * (branch.start + 1 + branch.end) // 2
            stats.token_count += len(branch)
            stats.flops += len(branch) * self._flops_per_token + pair_count * self._flops_per_pair
        stats.flat_token_count += sum(branch.end for branch in pack.branches)
        stats.flops += (
            len(set(zip(*pack.predictions.tolist(), strict=True))) * self._flops_per_prediction
        )
