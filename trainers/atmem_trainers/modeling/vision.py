"""A cache that runs the frozen vision encoder once for each distinct screenshot."""

import io
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import vision_utils
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import ImageSpan
from atmem_trainers.distributed import copy_to_device
from atmem_trainers.modeling.layers import compile_function, override_forward

_MAX_PREFETCHED_IMAGES = 64


class VisionFeatureCache:
    """An LRU cache of image features, keyed by content. Only one thread may call its methods."""

    def __init__(self, network: Any, encoder: SampleEncoder, *, should_compile: bool) -> None:
        self.encoded_count = 0
        self.flops = 0
        self._network = network
        self._encoder = encoder
        self._should_compile = should_compile
        self.reset_capacity(2 * 2**30)
        self._position_inputs: dict[tuple[int, ...], dict[str, Tensor]] = {}
        self._prefetched: dict[int, Future[Any]] = {}
        self._executor = ThreadPoolExecutor(8, "screenshots")

    def reset_capacity(self, max_bytes: int) -> None:
        """Discard all features, and limit the cache to `max_bytes`."""
        self._features = LRUCache[int, Tensor](max_bytes, lambda tensor: tensor.nbytes)

    def prefetch(self, images: Iterable[ImageSpan]) -> None:
        """Start decoding and resizing `images` in background threads."""
        for image in images:
            if len(self._prefetched) >= _MAX_PREFETCHED_IMAGES:
                return
            key = image.content_key
            if key not in self._features and key not in self._prefetched:
                self._prefetched[key] = self._executor.submit(self._preprocess_image, image)

    def get_features(self, images: Sequence[ImageSpan]) -> list[Tensor]:
        """Return a [levels, tokens, hidden size] tensor per image: embeddings, then DeepStack."""
        features = []
        for index, image in enumerate(images):
            self.prefetch(images[index : index + _MAX_PREFETCHED_IMAGES])
            if (tensor := self._features.get(image.content_key)) is None:
                tensor = self._encode_image(image)
                if tensor.nbytes <= self._features.maxsize:
                    self._features[image.content_key] = tensor
            features.append(tensor)
        return features

    def clear(self) -> None:
        """Discard all cached and prefetched images."""
        self._features.clear()
        self._prefetched.clear()

    def _preprocess_image(self, image: ImageSpan) -> Any:
        """Run the image processor. For Qwen, only decode and resize; the device does the rest."""
        if not image.grid:
            return self._encoder.preprocess_images([image])
        processor = self._encoder.processor
        height, width = (side * processor.patch_size * processor.merge_size for side in image.grid)
        decoded_image = Image.open(io.BytesIO(image.png)).convert("RGB")
        return np.asarray(decoded_image.resize((width, height), processor.resample))

    @torch.no_grad()
    def _encode_image(self, image: ImageSpan) -> Tensor:
        future = self._prefetched.pop(image.content_key, None)
        prepared = future.result() if future else self._preprocess_image(image)
        self.encoded_count += 1
        if image.grid:
            return self._encode_qwen(copy_to_device(prepared, self._network.device), *image.grid)
        pixels = {name: tensor.to(self._network.device) for name, tensor in prepared.items()}
        output = self._network.model.get_image_features(**pixels, return_dict=True)
        return torch.cat(list(output.pooler_output))[None]

    def _encode_qwen(self, image: Tensor, rows: int, columns: int) -> Tensor:
        vision_encoder = self._network.model.visual
        if (rows, columns) not in self._position_inputs:
            self._position_inputs[rows, columns] = _build_position_inputs(
                vision_encoder, rows, columns
            )
        patches = _split_into_patches(image, self._encoder.processor, vision_encoder.dtype)
        block = compile_function(_run_vision_block) if self._should_compile else _run_vision_block
        with (
            override_forward([vision_encoder.patch_embed], _embed_patches),
            override_forward(vision_encoder.blocks, block),
        ):
            output = vision_encoder(
                patches, return_dict=True, **self._position_inputs[rows, columns]
            )
        self.flops += _count_vision_flops(vision_encoder, len(patches))
        return torch.stack([output.pooler_output, *output.deepstack_features])


def _split_into_patches(image: Tensor, processor: Any, dtype: torch.dtype) -> Tensor:
    """Apply Qwen's normalization and patch layout to a resized [height, width, 3] image."""
    pixels = image.float() * (processor.rescale_factor if processor.do_rescale else 1)
    if processor.do_normalize:
        statistics = np.array([processor.image_mean, processor.image_std], np.float32)
        mean, deviation = copy_to_device(statistics, image.device)
        pixels = (pixels - mean) / deviation
    cell = -1, processor.merge_size, processor.patch_size
    cells = pixels.to(dtype).unflatten(1, cell).unflatten(0, cell).permute(0, 3, 1, 4, 6, 2, 5)
    frames: Tensor = cells.unsqueeze(5).expand(
        *cells.shape[:5], processor.temporal_patch_size, -1, -1
    )
    return frames.flatten(4).flatten(0, 3)


def _build_position_inputs(vision_encoder: Any, rows: int, columns: int) -> dict[str, Tensor]:
    """Precompute a grid's position inputs, to avoid a GPU synchronization for every image."""
    merge_size = vision_encoder.spatial_merge_size
    grid = torch.tensor([[1, rows * merge_size, columns * merge_size]])
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
        grid,
        num_grid_per_side=vision_encoder.num_grid_per_side,
        mode=vision_encoder.interpolation_mode,
        align_corners=vision_encoder.interpolation_align_corners,
        spatial_merge_size=merge_size,
    )
    return {
        "grid_thw": grid,
        "interp_indices": indices.to(vision_encoder.device),
        "interp_weights": weights.to(vision_encoder.device),
        "position_ids": vision_utils.get_vision_position_ids(grid, merge_size).to(
            vision_encoder.device
        ),
    }


def _embed_patches(embedding: Any, patches: Tensor) -> Tensor:
    """Apply the patch convolution as an equivalent and much faster matrix product."""
    return linear(patches, embedding.proj.weight.flatten(1), embedding.proj.bias)


def _run_vision_block(block: Any, hidden: Tensor, position_embeddings: Any, **_: Any) -> Tensor:
    """Run a Qwen3-VL block on one image, without the original's GPU synchronization."""
    attention = block.attn
    qkv = attention.qkv(block.norm1(hidden)).unflatten(1, (3, attention.num_heads, -1))
    query, key, value = qkv.unbind(1)
    query, key = apply_rotary_pos_emb_vision(query, key, *position_embeddings)
    query, key, value = (tensor[None].transpose(1, 2) for tensor in (query, key, value))
    attended = scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1)
    hidden = hidden + attention.proj(attended)
    return hidden + block.mlp(block.norm2(hidden))  # type: ignore[no-any-return]


def _count_vision_flops(vision_encoder: Any, patch_count: int) -> int:
    def count_weights(*modules: Any) -> int:
        return sum(
            parameter.numel()
            for module in modules
            for parameter in module.parameters()
            if parameter.ndim > 1
        )

    merged_count = patch_count // vision_encoder.spatial_merge_size**2
    patch_weights = count_weights(vision_encoder.patch_embed, vision_encoder.blocks)
    merger_weights = count_weights(vision_encoder.merger, vision_encoder.deepstack_merger_list)
    return int(
        2 * patch_count * patch_weights
        + 2 * merged_count * merger_weights
        + 4 * patch_count**2 * vision_encoder.config.hidden_size * len(vision_encoder.blocks)
    )
