"""Train a small model from random weights on text screens, with SFT and then STR-GRPO.

Each stage has a time limit, and is evaluated on unseen instances of the training templates, the
held-out templates and DataScope V1.
"""

import argparse
import itertools
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from atmem_datascope.environment import PhoneEnvironment, open_environment
from atmem_datascope.evaluation.plan import is_held_out
from atmem_datascope.families import FAMILIES
from atmem_datascope.templates import TEMPLATES
from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_trainers import distributed
from atmem_trainers.config import ModelConfig, OptimizerConfig
from atmem_trainers.data.batching import build_batches
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import Sample
from atmem_trainers.modeling.model import PolicyModel, choose_dtype, load_model
from atmem_trainers.random_models import train_tokenizer
from atmem_trainers.rl.config import (
    ObjectiveConfig,
    RlOptimizerConfig,
    RolloutConfig,
    StrGrpoConfig,
)
from atmem_trainers.rl.groups import plan_groups
from atmem_trainers.rl.loop import create_trainer
from atmem_trainers.sft import encode_episodes, run_sft_step
from atmem_trainers.synthesis import Demonstration, synthesize
from atmem_trainers.training.learner import Learner
from benchmarks.scoring import evaluate_model, print_metrics, select_metrics

# A model with random weights cannot use instructions, so they are reduced to one line.
SETTINGS = EpisodeSettings(instructions="Use the phone.")
TRAINING_TEMPLATES = [name for name in TEMPLATES if not is_held_out(name)]
SUITES = {
    "trained templates": TRAINING_TEMPLATES,
    "held-out templates": [name for name in TEMPLATES if is_held_out(name)],
    "DataScope V1": list(FAMILIES),
}
MAX_REPLY_TOKENS = 384
PACK_TOKENS = 131_072
SCHEDULE_STEPS = 10_000
_PRINTED_PREFIXES = ("success/o", "memory/e", "train/groups", "train/mismatch", "seconds")
Batch = list[Sample]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--sft-seconds", type=float, default=240)
    parser.add_argument("--rl-seconds", type=float, default=90)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=512, help="a multiple of 128")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--instances", type=int, default=1, help="evaluated per template")
    parser.add_argument("--max-steps", type=int, default=60, help="in evaluation; RL uses half")
    parser.add_argument(
        "--most", dest="max_templates", type=int, help="maximum templates to evaluate per suite"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    # Evaluation is CPU-bound Python, so it runs in separate processes during the next stage.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for _ in range(2):
            pool.submit(time.sleep, 1)  # This starts the workers before they are needed.
        evaluations = []
        for stage_name, run_stage in {"sft": run_sft, "str_grpo": run_str_grpo}.items():
            model_directory = options.output / stage_name
            run_stage(options).weights.export(model_directory, ObservationConfig(), SETTINGS)
            evaluations += [
                pool.submit(evaluate_stage, model_directory, is_memory_enabled, options)
                for is_memory_enabled in (True, False)
            ]
        for evaluation in evaluations:
            evaluation.result()


def run_sft(options: argparse.Namespace) -> Learner:
    """Train on newly synthesized batches, with a learning rate that follows the elapsed time."""
    tokenizer_corpus = (
        text
        for episode in synthesize_demonstrations(seed=1)
        for step in episode.steps
        for text in (step.prompt.messages()[1]["content"], step.reply)
    )
    encoder = SampleEncoder(train_tokenizer(tokenizer_corpus, vocab_size=3072))
    encoder.tokenizer.save_pretrained(options.output / "tokenizer")
    worker_count = max(1, (os.cpu_count() or 1) - 2)
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork")) as pool:
        futures = (pool.submit(synthesize_batches, options, seed) for seed in itertools.count(2))
        batches = prefetch_batches(deque(itertools.islice(futures, 2 * worker_count)), futures)
        model = create_random_model(encoder, options)
        optimizer = OptimizerConfig(learning_rate=1.5e-3, weight_decay=0.1, betas=(0.9, 0.95))
        learner = Learner(model, optimizer, SCHEDULE_STEPS)
        run_sft_step(learner, next(batches))  # This excludes compilation from the time limit.
        start_time, losses, token_count = time.monotonic(), [], 0
        while (seconds := time.monotonic() - start_time) < options.sft_seconds:
            learner.step_count = int(SCHEDULE_STEPS * seconds / options.sft_seconds)
            report = run_sft_step(learner, next(batches))
            losses.append(report.loss)
            token_count += report.compute_stats.token_count
            if len(losses) % 500 == 0:
                print_metrics(sft_updates=len(losses), seconds=seconds, loss=fmean(losses[-50:]))
        pool.shutdown(cancel_futures=True)
    print_metrics(
        device=torch.cuda.get_device_name() if model.device.type == "cuda" else "cpu",
        parameters=sum(weight.numel() for weight in model.parameters()),
        sft_updates=len(losses),
        tokens=token_count,
        loss=fmean(losses[-50:]),
    )
    return learner


def run_str_grpo(options: argparse.Namespace) -> Learner:
    config = StrGrpoConfig(
        output=options.output,
        model=ModelConfig(name=str(options.output / "sft"), pack_tokens=PACK_TOKENS),
        iterations=1,
        settings=SETTINGS.model_copy(update={"max_steps": options.max_steps // 2}),
        rollouts=RolloutConfig(
            groups=options.groups,
            group_size=8,
            parallel=8 * options.groups,
            max_reply_tokens=MAX_REPLY_TOKENS,
        ),
        objective=ObjectiveConfig(updates=min(2, options.groups)),
        optimizer=RlOptimizerConfig(learning_rate=2e-5),
    )
    trainer, start_time = create_trainer(config, load_model(config.model)), time.monotonic()

    def open_training_environment(seed: int) -> PhoneEnvironment:
        return open_environment(TRAINING_TEMPLATES[seed % len(TRAINING_TEMPLATES)], seed=seed)

    for iteration in itertools.count(1):
        metrics = trainer.run_iteration(plan_groups(config, open_training_environment, iteration))
        print_metrics(iteration=iteration, **select_metrics(metrics, _PRINTED_PREFIXES))
        if time.monotonic() - start_time > options.rl_seconds:
            break
    return trainer.learner


def evaluate_stage(
    model_directory: Path, is_memory_enabled: bool, options: argparse.Namespace
) -> None:
    evaluate_model(
        ModelConfig(name=str(model_directory), compile=False),
        {suite: names[: options.max_templates] for suite, names in SUITES.items()},
        instance_count=options.instances,
        is_memory_enabled=is_memory_enabled,
        settings=SETTINGS.model_copy(update={"max_steps": options.max_steps}),
        max_reply_tokens=MAX_REPLY_TOKENS,
    )


def create_random_model(encoder: SampleEncoder, options: argparse.Namespace) -> PolicyModel:
    network_config = Qwen3Config(
        vocab_size=len(encoder.tokenizer),
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        num_key_value_heads=options.width // 128,
        head_dim=64,
        tie_word_embeddings=True,
        eos_token_id=encoder.tokenizer.eos_token_id,
    )
    config = ModelConfig(name="from scratch", pack_tokens=PACK_TOKENS)
    torch.manual_seed(0)
    with distributed.get_device():
        network = AutoModelForCausalLM.from_config(network_config, dtype=choose_dtype(config))
    return PolicyModel(network, encoder, config)


def synthesize_demonstrations(seed: int) -> Iterator[Demonstration]:
    """Yield one episode per training template. `seed` must not be 0, which evaluation uses."""
    episode_count = len(TRAINING_TEMPLATES)
    return synthesize(
        episode_count, seed=seed, settings=SETTINGS, templates=TRAINING_TEMPLATES, levels=["V1"]
    )


def synthesize_batches(options: argparse.Namespace, seed: int) -> list[Batch]:
    encoder = load_encoder(options.output / "tokenizer")
    episodes = encode_episodes(encoder, synthesize_demonstrations(seed))
    return build_batches(list(episodes.values()), options.batch_size, 2, (seed,))[:-1]


@cache
def load_encoder(tokenizer_directory: Path) -> SampleEncoder:
    return SampleEncoder(AutoTokenizer.from_pretrained(tokenizer_directory))


def prefetch_batches(
    pending: deque[Future[list[Batch]]], futures: Iterator[Future[list[Batch]]]
) -> Iterator[Batch]:
    """Yield the batches of the oldest future in `pending`, and refill it from `futures`."""
    for future in futures:
        pending.append(future)
        yield from pending.popleft().result()


if __name__ == "__main__":
    main()
