"""Tiny learners, and models that are fine-tuned until they sometimes solve `TwoButtons`."""

import itertools
import sys
from pathlib import Path

import pytest

from atmem_sdk import Memory
from atmem_sdk.agent import (
    Action,
    Episode,
    EpisodeSettings,
    ObservationConfig,
    Reply,
    open_environment,
    write_reply,
)
from atmem_trainers.config import ModelConfig, OptimizerConfig
from atmem_trainers.modeling.model import load_model
from atmem_trainers.random_models import random_model
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.engines.protocol import GenerationRequest
from atmem_trainers.training.learner import Learner

# A config names its environments by module.
sys.path.append(str(Path(__file__).parent))


@pytest.fixture(scope="session")
def make_learner():
    def create_learner(directory, learning_rate=1e-2, **model):
        config = ModelConfig(name=str(directory), **model)
        return Learner(load_model(config), OptimizerConfig(learning_rate=learning_rate), 100)

    return create_learner


@pytest.fixture(scope="session")
def make_requests(screenshot):
    """One step of six episodes in two groups, which share prefixes at several depths."""

    def create_requests(encoder, step, max_tokens=12):
        requests = []
        for episode in range(6):
            history = " ".join(f"read {episode // 2} note {n}" * 4 for n in range(step))
            goal = "pay open vendor amount " * 12 if episode < 4 else "save list " * 25
            parts = [{"type": "text", "text": f"{goal} {history} now"}]
            if encoder.processor:
                parts.append({"type": "image", "image": screenshot(step + episode % 2)})
            system = {"role": "system", "content": "march invoice folder " * 15}
            prompt = encoder.encode_prompt([system, {"role": "user", "content": parts}])
            requests.append(
                GenerationRequest(episode, prompt, 10 * step + episode, max_tokens - episode)
            )
        return requests

    return create_requests


BUTTONS = "two_buttons:open_world"
SETTINGS = EpisodeSettings(instructions="Do it.", max_steps=3)


def iter_demonstration_steps(sight, mistake_flags):
    """Yield the messages and replies of a teacher that writes unnecessary memory half the time."""
    with Memory(":memory:") as memory:
        choices = itertools.product(
            (0, 1), mistake_flags, (None, {"constraints": ["x"]}), (True, False)
        )
        for index, (seed, is_mistake, update, memory_on) in enumerate(choices):
            task = memory.task(str(index)) if memory_on else None
            environment = open_environment(BUTTONS, seed=seed)
            episode = Episode(environment, task, sight=sight, settings=SETTINGS)
            for reply in (
                write_reply(update, "go", Action("click", index=seed ^ is_mistake)),
                write_reply(None, "end", Action("status", goal_status="complete")),
            ):
                yield episode.prompt().messages(), reply
                episode.advance(Reply(reply))


@pytest.fixture(scope="session")
def finetuned_model(tmp_path_factory):
    return finetune_tiny_model(
        "tiny-text", ObservationConfig(), tmp_path_factory.mktemp("finetuned_model") / "model"
    )


@pytest.fixture(scope="session")
def finetuned_vision_model(tmp_path_factory):
    return finetune_tiny_model(
        "tiny-vl",
        ObservationConfig(screenshot=True),
        tmp_path_factory.mktemp("finetuned_model") / "model",
    )


def finetune_tiny_model(shape, sight, directory):
    """Train a tiny model to follow the goal and then to make some mistakes, and export it."""
    texts = [
        text
        for messages, reply in iter_demonstration_steps(ObservationConfig(), [0])
        for text in (messages[1]["content"], reply)
    ]
    model = random_model(shape, texts)
    learner = Learner(model, OptimizerConfig(learning_rate=1e-2, betas=(0.9, 0.95)), 220)
    for mistake_flags, step_count in (([0], 180), ([0, 0, 1], 40)):
        steps = iter_demonstration_steps(sight, mistake_flags)
        samples = [
            model.encoder.append_reply_text(model.encoder.encode_prompt(messages), reply)
            for messages, reply in steps
        ]
        for _ in range(step_count):
            learner.step(samples, lambda _, logprobs: -logprobs.sum(), len(samples))
    learner.weights.export(directory, sight, SETTINGS)
    return directory


@pytest.fixture
def make_config(finetuned_model, tmp_path):
    def create_config(output="run", **changes):
        config = {
            "output": tmp_path / output,
            "model": {"name": str(finetuned_model)},
            "environments": [BUTTONS],
            "iterations": 1,
            "settings": SETTINGS.model_dump(),
            "rollouts": {"groups": 2, "group_size": 4, "max_reply_tokens": 40},
            "optimizer": {"learning_rate": 1e-3},
        }
        for key, value in changes.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        return StrGrpoConfig(**config)

    return create_config
