"""The stages that produce models: random initialization with data synthesis, SFT and RL."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from atmem_datascope.evaluation.concurrency import create_temporary_task
from atmem_datascope.micro_suite import STAFF_NAMES, TEAM_NAMES
from atmem_sdk import Memory
from atmem_trainers.ablation.config import METHODS, AblationConfig
from atmem_trainers.ablation.instances import (
    FIRST_TRAIN_SEED,
    FIRST_VALIDATION_SEED,
    MAX_REPLY_TOKENS,
    SETTINGS,
    open_instance,
)
from atmem_trainers.ablation.teacher import create_demonstration
from atmem_trainers.config import ModelConfig, OptimizerConfig, SftConfig
from atmem_trainers.random_models import train_tokenizer
from atmem_trainers.rl.config import RlOptimizerConfig, RolloutConfig, StrGrpoConfig
from atmem_trainers.rl.loop import train_str_grpo
from atmem_trainers.sft import train_sft
from atmem_trainers.synthesis import Dataset, Demonstration

# Each name, team and PIN digit is a separate token, so that the model must copy it. The fixed text
# between them may merge into one token, but never across the parts of a reply.
_SPLIT_PATTERN = "|".join(
    [
        *STAFF_NAMES,
        *TEAM_NAMES,
        r"\d(?=\d\d)|(?<=\d)\d",
        r"(?<=</task_memory>)\n",
        r"(?=Action:|<task_state>|Current screen:)",
    ]
)
_MAX_VOCAB_SIZE = 2048
_TOKENIZER_EPISODES = 600
_VALIDATION_EPISODES = 60
_HEAD_SIZE = 16


def build_model_config(directory: Path) -> ModelConfig:
    """Return the config with which every stage loads the model in `directory`."""
    return ModelConfig(
        name=str(directory), dtype="float32", pack_tokens=2048, compile=False, recompute="never"
    )


def create_base_model(config: AblationConfig, data_directory: Path, output_directory: Path) -> None:
    """Write the teacher's episodes, a tokenizer that is trained on them, and random weights."""
    dataset = Dataset.create(data_directory, settings=SETTINGS)
    dataset.add(_iter_demonstrations(config.episodes))
    tokenizer = train_tokenizer(_iter_tokenizer_texts(dataset), _MAX_VOCAB_SIZE, _SPLIT_PATTERN)
    head_count = config.width // _HEAD_SIZE
    architecture = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=config.width,
        intermediate_size=2 * config.width,
        num_hidden_layers=config.layers,
        num_attention_heads=head_count,
        num_key_value_heads=head_count,
        head_dim=_HEAD_SIZE,
        initializer_range=config.width**-0.5 / 2,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(architecture).save_pretrained(output_directory / "model")
    tokenizer.save_pretrained(output_directory / "model")


def run_sft_stage(
    config: AblationConfig, data_directory: Path, base_directory: Path, output_directory: Path
) -> None:
    """Fine-tune the base model for a fixed number of epochs."""
    optimizer = OptimizerConfig(
        learning_rate=config.sft_learning_rate, weight_decay=0.1, betas=(0.9, 0.98)
    )
    train_sft(
        SftConfig(
            output=output_directory,
            model=build_model_config(base_directory / "model"),
            optimizer=optimizer,
            data=data_directory,
            epochs=config.epochs,
            run_length=1,
            checkpoint_every=500,
        )
    )


def run_rl_stage(
    config: AblationConfig, method: str, seed: int, sft_directory: Path, output_directory: Path
) -> None:
    """Train the SFT model with `method`. For one `seed`, all methods get the same instances."""
    rollouts = RolloutConfig(
        groups=config.groups,
        group_size=config.group_size,
        parallel=config.groups * config.group_size,
        max_reply_tokens=MAX_REPLY_TOKENS,
    )
    run_config = StrGrpoConfig(
        output=output_directory,
        model=build_model_config(sft_directory / "model"),
        optimizer=RlOptimizerConfig(learning_rate=config.rl_learning_rate, schedule="cosine"),
        seed=seed,
        iterations=config.iterations,
        rollouts=rollouts,
        objective=METHODS[method],
        checkpoint_every=10,
    )
    train_str_grpo(run_config, open_instance)


def _iter_demonstrations(count: int) -> Iterator[Demonstration]:
    validation_seeds = range(FIRST_VALIDATION_SEED, FIRST_VALIDATION_SEED + _VALIDATION_EPISODES)
    with Memory(":memory:") as memory:
        for seed in (*validation_seeds, *range(FIRST_TRAIN_SEED, FIRST_TRAIN_SEED + count)):
            with create_temporary_task(memory) as task:
                yield create_demonstration(seed, task)


def _iter_tokenizer_texts(dataset: Dataset) -> Iterator[str]:
    """Yield the text between the chat template's special tokens."""
    for episode in islice(dataset.episodes(), _TOKENIZER_EPISODES):
        for step in episode.steps:
            yield from (f"{turn['role']}\n{turn['content']}" for turn in step.prompt.messages())
            yield from ("assistant\n", step.reply)
