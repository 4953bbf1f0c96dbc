"""Write `f6ed8e5.tar.xz` in the working directory, for test_compatibility.py.

This script uses the API of commit f6ed8e5. Run it in an empty directory, with that commit's
packages and its tests/trainers/rl on PYTHONPATH.
"""

import itertools
import shutil
import tarfile
from pathlib import Path

import msgspec
import torch
from atmem_trainers.learner import Learner
from atmem_trainers.models import load_model
from transformers import Qwen3Config, Qwen3ForCausalLM
from two_buttons import TwoButtons

from atmem_sdk import Memory
from atmem_sdk.agent import PAPER, Action, Episode, Reply, Settings, Sight, write_reply
from atmem_trainers.config import ModelConfig, OptimizerConfig, SftConfig, read_config
from atmem_trainers.random_models import train_tokenizer
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.loop import train_str_grpo
from atmem_trainers.sft import train_sft
from atmem_trainers.synthesis import Dataset, Demonstration, Example, synthesize

SFT_CONFIG = """
data = "buttons"
output = "sft"
max_steps = 302
checkpoint_every = 300
evaluate_every = 1000
model.name = "base"
optimizer = { learning_rate = 1e-2, betas = [0.9, 0.95], schedule = "constant" }
"""
STR_GRPO_CONFIG = """
output = "str-grpo"
environments = ["two_buttons:open_world"]
iterations = 2
model = { name = "sft-model", lora = { rank = 2, targets = ["q_proj", "down_proj"] } }
rollouts = { groups = 2, group_size = 8, max_reply_tokens = 40 }
optimizer.learning_rate = 1e-3
"""
PHONE_DATASETS = {
    "delta": (Sight(), Settings(history=4)),
    "paper": (Sight(screenshot=True, max_side=32, coordinates="thousandths"), PAPER),
}


def write_base_model():
    settings, episodes = Settings(instructions="Do it.", max_steps=3), []
    variants = itertools.product((0, 1), (0, 0, 1), (None, {"constraints": ["x"]}), (True, False))
    for index, (seed, mistake, update, memory_on) in enumerate(variants):
        task = Memory(":memory:").task("task") if memory_on else None
        episode, steps = Episode(TwoButtons(seed), task, settings=settings), []
        for reply in (
            write_reply(update, "go", Action("click", index=seed ^ mistake)),
            write_reply(None, "end", Action("status", goal_status="complete")),
        ):
            steps.append(Example(episode.prompt(), reply))
            episode.advance(Reply(reply))
        episodes.append(Demonstration(str(index), steps))
    Dataset.create("buttons", settings=settings).add(episodes)
    steps = [step for episode in episodes for step in episode.steps]
    texts = [text for step in steps for text in (step.prompt.messages()[1]["content"], step.reply)]
    tokenizer = train_tokenizer(texts, 400, r"[^\n]+|\n")
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    Qwen3ForCausalLM(config).save_pretrained("base")
    tokenizer.save_pretrained("base")


def write_interrupted_run(name, toml, config_class, train):
    """Run to the end, then delete the last checkpoint and move the result to `NAME-model`."""
    (path := Path(f"{name}.toml")).write_text(toml.lstrip())
    train(read_config(path, config_class)).rename(f"{name}-model")
    shutil.rmtree(max(Path(name, "checkpoints").iterdir()))
    shutil.rmtree(Path(name, "tensorboard"))


def write_phone_dataset(name, sight, settings):
    options = {"sight": sight, "settings": settings, "levels": ["V1"]}
    episodes = [
        *synthesize(1, templates=["NoteCashToExpenses"], recoveries=0, **options),
        *synthesize(2, templates=["LikeSong", "AddTask"], recoveries=1, **options),
    ]
    Dataset.create(f"{name}-data", sight, settings).add(episodes)
    expected = {
        episode.id: {
            "labels": [episode.split, episode.template, episode.fault],
            "steps": [[step.prompt.messages(), step.reply, step.train] for step in episode.steps],
        }
        for episode in episodes
    }
    Path(f"{name}-episodes.json").write_bytes(msgspec.json.encode(expected))
    learner = Learner(load_model(ModelConfig(name="base")), OptimizerConfig(), 1)
    learner.weights.export(Path(f"{name}-model"), sight, settings)


write_base_model()
write_interrupted_run("sft", SFT_CONFIG, SftConfig, train_sft)
write_interrupted_run("str-grpo", STR_GRPO_CONFIG, StrGrpoConfig, train_str_grpo)
for dataset_name, (observation_config, episode_settings) in PHONE_DATASETS.items():
    write_phone_dataset(dataset_name, observation_config, episode_settings)
paths = sorted(Path().iterdir())
with tarfile.open("f6ed8e5.tar.xz", "w:xz") as archive:
    for archived_path in paths:
        archive.add(archived_path)
