"""Train SmolLM2-135M-Instruct with SFT and then STR-GRPO on two short templates, on a CPU.

The base model and each stage are evaluated on unseen instances. Running the command again resumes.
"""

import argparse
from pathlib import Path

from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_trainers.config import ModelConfig, OptimizerConfig, SftConfig
from atmem_trainers.rl.config import RlOptimizerConfig, RolloutConfig, StrGrpoConfig
from atmem_trainers.rl.loop import train_str_grpo
from atmem_trainers.sft import train_sft
from atmem_trainers.synthesis import Dataset, synthesize
from benchmarks.scoring import evaluate_model

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = ["WriteNote", "CountMissedCalls"]
# The default instructions would be most of each prompt, so only the base model receives them.
SETTINGS = EpisodeSettings(max_steps=7, instructions="Use the phone.")
MAX_REPLY_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--dtype", default="float32", help="bfloat16, if the CPU supports it")
    parser.add_argument("--episodes", type=int, default=48)
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument(
        "--instances", type=int, default=8, help="instances to evaluate per template"
    )
    options = parser.parse_args()

    def create_model_config(name: object) -> ModelConfig:
        return ModelConfig(name=str(name), dtype=options.dtype, max_length=8192)

    def print_scores(name: object, settings: EpisodeSettings = SETTINGS) -> None:
        evaluate_model(
            create_model_config(name),
            {"templates": TEMPLATES},
            instance_count=options.instances,
            is_memory_enabled=True,
            settings=settings,
            max_reply_tokens=MAX_REPLY_TOKENS,
        )

    if not (data_directory := options.output / "data").exists():
        episodes = synthesize(
            options.episodes, seed=1, settings=SETTINGS, templates=TEMPLATES, levels=["V1"]
        )
        Dataset.create(data_directory, ObservationConfig(), SETTINGS).add(episodes)
    sft_model_directory = train_sft(
        SftConfig(
            data=data_directory,
            output=options.output / "sft",
            model=create_model_config(BASE_MODEL),
            batch_size=4,
            run_length=1,
            optimizer=OptimizerConfig(learning_rate=4e-4, warmup=0.1),
        )
    )
    print_scores(sft_model_directory)
    rl_model_directory = train_str_grpo(
        StrGrpoConfig(
            output=options.output / "str-grpo",
            model=create_model_config(sft_model_directory),
            environments=tuple(f"datascope:{name}:V1" for name in TEMPLATES),
            iterations=options.iterations,
            checkpoint_every=2,
            rollouts=RolloutConfig(groups=2, group_size=8, max_reply_tokens=MAX_REPLY_TOKENS),
            optimizer=RlOptimizerConfig(learning_rate=1e-5),
        )
    )
    print_scores(rl_model_directory)
    print_scores(BASE_MODEL, EpisodeSettings(max_steps=SETTINGS.max_steps))


if __name__ == "__main__":
    main()
