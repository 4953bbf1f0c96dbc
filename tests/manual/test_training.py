"""Tests of the training pages, with tiny random models."""

import json
import tomllib
from pathlib import Path

import httpx

from atmem_trainers.random_models import random_model
from atmem_trainers.rl.config import StrGrpoConfig

from .blocks import PAGES, ROOT
from .substitutions import apply_substitutions


def save_model(shape, directory="."):
    model = random_model(shape, [PAGES["protocol.md"].read_text()])
    model.network.save_pretrained(Path(directory, shape))
    model.encoder.save(Path(directory, shape))


def load_metrics(run_directory):
    lines = Path(run_directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_sft_and_then_str_grpo(reader):
    def check_recipe_extension(tables):
        recipe = (ROOT / "recipes/str-grpo/qwen3-vl-4b-lora.toml").read_text()
        assert StrGrpoConfig(**tomllib.loads(recipe + tables)).vllm.urls

    for recipe in ROOT.glob("recipes/*/qwen*.toml"):
        if "nodes" not in recipe.name:
            (copy := recipe.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(apply_substitutions(recipe.read_text(), {}))
    save_model("tiny-vl")

    reader.follow("training.md")
    report, _ = json.JSONDecoder().raw_decode(reader.output, reader.output.index("{\n"))
    assert report["passed"] and report["str-grpo"]["passed"]
    assert report["equivalence"]["tree_error"]["gradients"] < 1e-4
    tree, flat = report["sft"]["tree"], report["sft"]["flat"]
    assert tree["tokens_per_second"] > 2 * tree["computed_tokens_per_second"]
    assert flat["tokens_per_second"] == flat["computed_tokens_per_second"]
    assert report["sft"]["longest"]["tokens"] > report["sft"]["mean_sample_tokens"]
    assert Path("runs/sft-8b/model/atmem.json").exists()

    reader.follow("str-grpo.md", check_recipe_extension)
    assert [line["episodes/left_out"] for line in load_metrics("runs/str-grpo-4b-lora")] == [0]
    assert httpx.get(f"http://{reader.hosts['tensorboard']}/data/logdir").json()["logdir"] == "runs"


def test_own_environment(reader):
    save_model("tiny-text", "job")
    reader.follow("own-environment.md")
    assert "10 added" in reader.output and "ended as" in reader.output
    first, *_, last = load_metrics("job/runs/sft")
    assert last["held_out/loss"] < first["loss"]
    assert [line["episodes/left_out"] for line in load_metrics("job/runs/str-grpo")] == [0]
    [summary] = (json.loads(path.read_text()) for path in Path("job").glob("*/*/summary.json"))
    pairs = [(row["baseline"], row["pairs"]) for row in summary["differences"]]
    assert pairs == [("none", 2), ("baseline", 2)] and not summary["tokens_estimated"]


def test_ablation(reader):
    sizes = {"layers": 1, "episodes": 6, "iterations": 1, "groups": 1, "held_out": 6}
    Path("tiny.toml").write_text("".join(f"{key} = {size}\n" for key, size in sizes.items()))
    reader.follow("ablation.md")
    header = Path("runs/ablation/table.md").read_text().splitlines()[0]
    assert header in reader.output and header in PAGES["ablation.md"].read_text()
