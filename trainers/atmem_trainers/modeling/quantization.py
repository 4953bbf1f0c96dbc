"""Frozen 4-bit base weights for QLoRA, in bitsandbytes' format.

A quantized layer exposes a dequantized `weight`, so adapters, compiled layers and the export all
treat it as an ordinary linear layer.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from atmem_sdk import MissingExtra


class QuantizedLinear(nn.Linear):
    """A frozen linear layer that stores 4-bit codes, and one scale for each block of weights."""

    codes: Tensor
    scales: Tensor
    dtype_marker: Tensor

    def __init__(self, codes: Tensor, state: Any, bias: Any, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = state.shape
        self.block_size, self.code_type = state.blocksize, state.quant_type
        self.register_parameter("bias", bias)
        scales = state.absmax
        if state.nested:
            scales = import_bitsandbytes().functional.dequantize_blockwise(scales, state.state2)
            scales += state.offset
        self.register_buffer("codes", codes.view(torch.uint8), persistent=False)
        self.register_buffer("scales", scales.float(), persistent=False)
        # An empty buffer follows `Module.to`, and so records the dtype of the passes.
        self.register_buffer("dtype_marker", codes.new_empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight matrix, dequantized on every access."""
        shape, dtype = (self.out_features, self.in_features), self.dtype_marker.dtype
        weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            self.codes, self.scales, self.block_size, self.code_type, shape, dtype
        )
        return weight


def quantize_decoder(network: Any, device: torch.device) -> None:
    """Quantize the decoder's linear layers to NF4 one by one, and move `network` to `device`."""
    quantize = import_bitsandbytes().functional.quantize_4bit
    for name in _list_decoder_linear_names(network):
        layer = network.get_submodule(name)
        codes, state = quantize(layer.weight.detach().to(device), quant_type="nf4")
        network.set_submodule(name, QuantizedLinear(codes, state, layer.bias, network.dtype))
    network.to(device)


def is_4bit_checkpoint(config: Any) -> bool:
    """Return whether a transformers `config` describes a bitsandbytes 4-bit checkpoint."""
    return bool((getattr(config, "quantization_config", None) or {}).get("load_in_4bit"))


def convert_4bit_layers(network: Any) -> None:
    """Replace bitsandbytes' layers in a loaded checkpoint. Only the decoder's stay quantized."""
    layer_class, decoder_names = (
        import_bitsandbytes().nn.Linear4bit,
        _list_decoder_linear_names(network),
    )
    for name in [
        name for name, submodule in network.named_modules() if isinstance(submodule, layer_class)
    ]:
        bitsandbytes_layer = network.get_submodule(name)
        layer = QuantizedLinear(
            bitsandbytes_layer.weight.data,
            bitsandbytes_layer.weight.quant_state,
            bitsandbytes_layer.bias,
            network.dtype,
        )
        network.set_submodule(name, layer if name in decoder_names else _dequantize_layer(layer))
    # Without these markers, peft and `save_pretrained` treat the network as unquantized.
    del network.config.quantization_config
    for marker in ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit"):
        vars(network).pop(marker, None)


def find_quantized_layers(module: nn.Module) -> Iterator[tuple[str, QuantizedLinear]]:
    """Yield the name and layer of each quantized layer in `module`."""
    return (
        (name, submodule)
        for name, submodule in module.named_modules()
        if isinstance(submodule, QuantizedLinear)
    )


def _list_decoder_linear_names(network: Any) -> list[str]:
    layers = set(network.get_decoder().modules()) - {network.get_output_embeddings()}
    return [
        name
        for name, submodule in network.named_modules()
        if submodule in layers and isinstance(submodule, nn.Linear)
    ]


def _dequantize_layer(layer: QuantizedLinear) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
    dense.weight, dense.bias = nn.Parameter(layer.weight), layer.bias
    return dense


def import_bitsandbytes() -> Any:
    """Return the bitsandbytes module, or raise `MissingExtra` if it is not installed."""
    try:
        import bitsandbytes
    except ModuleNotFoundError as error:
        raise MissingExtra("qlora") from error
    return bitsandbytes
