"""Execution of decoder layers in training, with compilation and activation checkpointing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from atmem_trainers.config import ModelConfig
from atmem_trainers.modeling.attention import supports_flash_attention

LOGITS_PER_CHUNK = 2**28
# GPU memory kept free for gathered keys, temporary gradients and allocator fragmentation.
_GPU_HEADROOM_BYTES = 5 * 10**9


@contextmanager
def override_forward(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Call `forward(module, ...)` as each module's forward pass. Hooks such as FSDP's still run."""
    modules = list(modules)
    for module in modules:
        module.forward = partial(forward, module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


@cache
def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `function` once. Torch caches few graphs each, so use one per kind of pass."""
    # This fusion depends on the token count, so a short pack would trigger a recompilation.
    return torch.compile(function, options={"triton.mix_order_reduction": False})


def mark_dynamic_lengths(*tensors: Tensor, dimension: int = 1) -> None:
    """Mark `dimension` of each tensor as dynamic, so that one graph serves every length."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


class LayerRunner:
    """Runs the layers of one pass, and checkpoints those whose activations do not fit."""

    def __init__(
        self,
        config: ModelConfig,
        text_config: Any,
        template_tensor: Tensor,
        token_count: int,
        *,
        is_packed: bool,
    ) -> None:
        # The other attention path splits a pack in Python, and would recompile for each pack.
        self._is_compiled = (
            config.compile
            and is_packed
            and supports_flash_attention(template_tensor)
            and token_count > 1
        )
        self._recompute = config.recompute
        self._reserved_bytes = _estimate_reserved_bytes(
            text_config, token_count, template_tensor.element_size()
        )
        self._get_free_bytes = (
            _create_gpu_memory_reader(config) if template_tensor.is_cuda else _get_free_host_bytes
        )

    def __call__(self, layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        run: Callable[..., Any] = _run_layer
        if self._is_compiled:
            run, paths = compile_function(_run_layer), kwargs["paths"]
            mark_dynamic_lengths(
                hidden, *kwargs["position_embeddings"], paths.offsets, paths.host_offsets
            )
            mark_dynamic_lengths(paths.key_indices, dimension=0)
        if self._recompute == "always" or (
            self._recompute == "auto" and self._get_free_bytes() < self._reserved_bytes
        ):
            return checkpoint(
                partial(run, layer, **kwargs),
                hidden,
                *args,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        return run(layer, hidden, *args, **kwargs)


def _run_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _create_gpu_memory_reader(config: ModelConfig) -> Callable[[], float]:
    """Return a function that reads the free bytes, excluding other processes' allocations."""
    usable_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    max_bytes = (
        min(usable_bytes, (config.gpu_memory_gb or float("inf")) * 1e9) - _GPU_HEADROOM_BYTES
    )
    return lambda: max_bytes - torch.cuda.memory_allocated()


def _get_free_host_bytes() -> float:
    """Return the available host memory, less a quarter of the total for other programs."""
    memory = psutil.virtual_memory()
    return float(memory.available - memory.total / 4)


def _estimate_reserved_bytes(text_config: Any, token_count: int, value_bytes: int) -> int:
    """Estimate the size of all layer inputs, one layer's activations and gradients, and logits."""
    intermediate_size = (
        getattr(text_config, "intermediate_size", None) or 4 * text_config.hidden_size
    )
    values_per_token = (
        text_config.num_hidden_layers + 24
    ) * text_config.hidden_size + 10 * intermediate_size
    return int(
        value_bytes * values_per_token * token_count
        + 16 * min(token_count * text_config.vocab_size, LOGITS_PER_CHUNK)
    )
