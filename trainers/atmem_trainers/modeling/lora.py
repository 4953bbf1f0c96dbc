"""LoRA adapters, using peft's layers with a faster training pass."""

import zlib
from collections.abc import Sequence
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from atmem_trainers.config import LoraConfig
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.quantization import QuantizedLinear


def add_adapters(network: Any, layers: Sequence[nn.Module], lora: LoraConfig) -> peft.LoraConfig:
    """Freeze `network`, and add adapters to the linear modules of `layers`.

    Raises:
        TrainingError: A name in `lora.targets` matches no module.
    """
    layer_modules = {module for layer in layers for module in layer.modules()}
    linear_names = [
        name
        for name, module in network.named_modules()
        if module in layer_modules and isinstance(module, nn.Linear | Conv1D)
    ]
    available_targets = {name.rpartition(".")[2] for name in linear_names}
    if unknown_targets := set(lora.targets) - available_targets:
        raise TrainingError(
            f"model.lora.targets: no layer is called {', '.join(sorted(unknown_targets))}. "
            f"The decoder has {', '.join(sorted(available_targets))}."
        )
    target_names = [
        name
        for name in linear_names
        if name.rpartition(".")[2] in (lora.targets or available_targets)
    ]
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=target_names)
    peft.get_peft_model(network, config, autocast_adapter_dtype=False)
    for module in network.modules():
        if type(module) is Linear and type(module.base_layer) in (nn.Linear, QuantizedLinear):
            module.__class__ = _FusedLinear
    return config


def merge_adapter(layer: Any, seed: str, weights: Sequence[Tensor] = ()) -> Tensor:
    """Return the weight of a peft layer with its adapter added, in the base weight's dtype.

    An adapter changes most weights by less than half a bfloat16 step, which rounding to the nearest
    value would discard. bfloat16 is therefore rounded stochastically.

    Args:
        layer: The peft layer.
        seed: Determines the rounding, so that every process gets the same result.
        weights: The base, A and B matrices, to use instead of those in `layer`.
    """
    base, down, up = weights or _get_weights(layer)
    delta = (up.float() * layer.scaling["default"]) @ down.float()
    merged: Tensor = (delta.T if layer.fan_in_fan_out else delta).add_(base).contiguous()
    if base.dtype != torch.bfloat16:
        return merged
    generator = torch.Generator(merged.device).manual_seed(zlib.crc32(seed.encode()))
    noise = torch.empty_like(merged, dtype=torch.int32).random_(2**16, generator=generator)
    return ((merged.view(torch.int32) + noise) & -(2**16)).view(torch.float32).bfloat16()


def _get_weights(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    return layer.base_layer.weight, layer.lora_A["default"].weight, layer.lora_B["default"].weight


class _FusedLinear(Linear):
    """A LoRA layer that adds the adapter's product inside the base matrix product in training.

    peft materializes both products and then adds them, which needs several times the memory traffic
    in each direction.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(x, *args, **kwargs)
        base: Any = self.base_layer
        weights = _get_weights(self)
        rows: Tensor = _LoraProduct.apply(x.flatten(0, -2), *weights, self.scaling["default"])  # type: ignore[no-untyped-call]
        if base.bias is not None:
            rows = rows + base.bias
        return torch.unflatten(rows, 0, x.shape[:-1])


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, base: Tensor, down: Tensor, up: Tensor, scale: float) -> Any:
        low_rank = x @ down.T * scale
        ctx.save_for_backward(x, base, down, up, low_rank)
        ctx.scale = scale
        return _add_products(low_rank, up.T, x, base.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, base, down, up, low_rank = ctx.saved_tensors
        grad_low_rank = grad @ up * ctx.scale
        grad_x = _add_products(grad_low_rank, down, grad, base)
        return grad_x, None, grad_low_rank.T @ x, grad.T @ low_rank, None


# This is a custom operator because the compiler would otherwise unfuse the addition.
@torch.library.custom_op("atmem::two_products", mutates_args=())
def _add_products(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return (a @ b).addmm_(c, d)


@_add_products.register_fake
def _infer_product_shape(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])
