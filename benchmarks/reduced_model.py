"""The model for the CPU training benchmarks, small enough to train on one core in minutes."""

from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from atmem_trainers.random_models import train_tokenizer
from benchmarks.context import BenchmarkContext

_VOCABULARY_SIZE = 49_152 // 10


def save_reduced_model(context: BenchmarkContext, tokenizer_corpus: Iterable[str]) -> Path:
    """Save a random SmolLM2-135M with a tenth of its layers and vocabulary, and return its path."""
    model_directory = context.scratch_directory / "model"
    tokenizer = train_tokenizer(tokenizer_corpus, _VOCABULARY_SIZE)
    config = LlamaConfig(
        vocab_size=_VOCABULARY_SIZE,
        num_hidden_layers=context.scale_count(3, 1),
        hidden_size=context.scale_count(576, 36),
        intermediate_size=context.scale_count(1536, 36),
        num_attention_heads=context.scale_count(9, 3),
        num_key_value_heads=3,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    return model_directory
