"""Models with random weights and a newly trained tokenizer, which need no download."""

from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3VLConfig,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from atmem_trainers import distributed
from atmem_trainers.config import ModelConfig
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.modeling.model import PolicyModel, choose_dtype
from atmem_trainers.modeling.quantization import quantize_decoder

_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# Qwen's pre-tokenizer pattern, which splits at words, single digits and runs of punctuation.
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DECODER_KEYS = (
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)
_DECODER_SHAPES = {
    "tiny-text": (1024, 2, 32, 64, 4, 2, 16, True),
    "tiny-vl": (1024, 2, 32, 64, 4, 2, 16, True),
    "qwen3-vl-4b": (151_936, 36, 2560, 9728, 32, 8, 128, True),
    "qwen3-vl-8b": (151_936, 36, 4096, 12_288, 32, 8, 128, False),
}
_VISION_KEYS = (
    "depth",
    "hidden_size",
    "intermediate_size",
    "num_heads",
    "deepstack_visual_indexes",
)
_VISION_SHAPES = {
    "tiny-vl": (2, 16, 32, 2, [0]),
    "qwen3-vl-4b": (24, 1024, 4096, 16, [5, 11, 17]),
    "qwen3-vl-8b": (27, 1152, 4304, 16, [8, 16, 24]),
}


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, split_pattern: str = _SPLIT_PATTERN
) -> Any:
    """Train a byte-level BPE tokenizer with Qwen's special tokens and chat template.

    Args:
        texts: The training corpus.
        vocab_size: The maximum vocabulary size.
        split_pattern: A regular expression whose matches no token may span.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split_pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=files("atmem_trainers").joinpath("chatml.jinja").read_text(),
    )


def random_model(
    shape: str,
    texts: Iterable[str],
    config: ModelConfig | None = None,
    seed: int = 0,
    *,
    max_layers: int = 1000,
) -> PolicyModel:
    """Build a model with random weights on this process's device.

    Args:
        shape: `tiny-text`, `tiny-vl`, `qwen3-vl-4b` or `qwen3-vl-8b`.
        texts: The corpus on which the tokenizer is trained.
        config: The dtype, LoRA and other options.
        seed: The seed of the weights.
        max_layers: The maximum number of decoder layers.

    Returns:
        The model. `model.network.save_pretrained` and `model.encoder.save` write it to disk.
    """
    config = config or ModelConfig(name=shape)
    decoder_options: dict[str, Any] = dict(zip(_DECODER_KEYS, _DECODER_SHAPES[shape], strict=True))
    tokenizer = train_tokenizer(texts, decoder_options["vocab_size"])
    decoder_options |= {"eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 262_144}
    decoder_options["num_hidden_layers"] = min(decoder_options["num_hidden_layers"], max_layers)
    has_vision = shape in _VISION_SHAPES
    architecture = (
        _build_qwen3_vl_config(shape, decoder_options, tokenizer)
        if has_vision
        else Qwen3Config(**decoder_options)
    )
    model_class: Any = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    torch.manual_seed(seed)
    with distributed.get_device():
        network = model_class.from_config(architecture, dtype=choose_dtype(config))
    if config.quantization:
        quantize_decoder(network, distributed.get_device())
    return PolicyModel(
        network, SampleEncoder(tokenizer, _create_image_processor() if has_vision else None), config
    )


def randomize_adapters(model: PolicyModel) -> None:
    """Give any LoRA adapters an effect. Their B matrices are initialized to zero."""
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)


def _build_qwen3_vl_config(shape: str, decoder_options: dict[str, Any], tokenizer: Any) -> Any:
    head_scale = decoder_options["head_dim"] / 16
    spatial_section = int(2.5 * head_scale)
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_interleaved": True,
        "mrope_section": [
            decoder_options["head_dim"] // 2 - 2 * spatial_section,
            spatial_section,
            spatial_section,
        ],
    }
    vision_options = dict(zip(_VISION_KEYS, _VISION_SHAPES[shape], strict=True))
    return Qwen3VLConfig(
        text_config=decoder_options | {"rope_parameters": rope},
        vision_config=vision_options | {"out_hidden_size": decoder_options["hidden_size"]},
        tie_word_embeddings=decoder_options["tie_word_embeddings"],
        **{key: tokenizer.convert_tokens_to_ids(name) for key, name in _VISION_TOKENS.items()},
    )


def _create_image_processor() -> Any:
    return Qwen2VLImageProcessorPil(
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        size={"shortest_edge": 32 * 32, "longest_edge": 4096 * 4096},
    )
