from pathlib import Path

import pytest

from atmem_datascope.evaluation.plan import is_held_out
from atmem_datascope.templates import TEMPLATES
from atmem_sdk import AtmemError
from atmem_sdk.agent import PAPER, EpisodeSettings, ObservationConfig
from atmem_sdk.agent.settings import ServingConfig
from atmem_trainers.config import SftConfig, read_config
from atmem_trainers.errors import TrainingError
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.environments import create_environment_factory

RECIPES = Path(__file__).parents[3] / "recipes"
MINIMAL_CONFIG = 'output = "run"\niterations = 1\nmodel.name = "m"\n'


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("str-grpo/*.toml")), ids=lambda p: p.stem)
def test_recipe_starts_from_the_output_of_an_sft_recipe(recipe, monkeypatch):
    monkeypatch.delenv("ATMEM_ANDROID_WORLD_URLS", raising=False)
    config = read_config(recipe, StrGrpoConfig)
    sft_outputs = {
        read_config(path, SftConfig).output / "model" for path in RECIPES.glob("sft/*.toml")
    }
    assert Path(config.model.name) in sft_outputs
    if recipe.stem.endswith("nodes"):
        with pytest.raises(AtmemError, match="Set ATMEM_ANDROID_WORLD_URLS"):
            create_environment_factory(config.environments)
    else:
        assert create_environment_factory(config.environments)(0).goal
    if config.objective.paper:
        assert config.settings == PAPER


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rollouts.group_size = 5", "must be even"),
        ("rollouts.temperature = 0", "rollouts.temperature"),
        ("objective.updates = 33", "cannot exceed"),
        ("objective.alpha = nan", "objective.alpha"),
        ("objective.beta = 1", "objective.beta"),
        ("vllm.urls = []", "vllm.urls"),
        ('settings.dialect = "prose"', "settings.dialect"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, line, cause):
    (tmp_path / "run.toml").write_text(MINIMAL_CONFIG + line)
    with pytest.raises(TrainingError, match=cause):
        read_config(tmp_path / "run.toml", StrGrpoConfig)


def test_wildcard_selects_only_training_templates():
    open_world = create_environment_factory(["datascope:*:V2"])
    worlds = [open_world(seed).world for seed in range(60)]
    names = {world.recipe.name for world in worlds}
    assert len(names) > 30
    assert names <= {name for name in TEMPLATES if not is_held_out(name)}
    assert {world.level for world in worlds} == {"V2"}


def test_recorded_step_limit_is_set_only_if_it_is_not_the_default():
    config = StrGrpoConfig(output="run", iterations=1, model={"name": "m"})
    for limit, expected_fields in ((7, {"max_steps"}), (EpisodeSettings().max_steps, set())):
        serving_config = ServingConfig(
            sight=ObservationConfig(), settings=EpisodeSettings(max_steps=limit)
        )
        assert (
            config.with_serving_defaults(serving_config).settings.model_fields_set
            == expected_fields
        )
