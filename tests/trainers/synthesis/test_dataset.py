import gzip
import json

import datasets
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atmem_datascope.environment import open_environment
from atmem_datascope.families import FAMILIES
from atmem_datascope.reference import open_policy
from atmem_datascope.templates import TEMPLATES
from atmem_sdk import AtmemError, Memory
from atmem_sdk.agent import PAPER, EpisodeSettings, ObservationConfig, Prompt, Turn, run_episode
from atmem_trainers.synthesis import Dataset, Demonstration, Example, rows, synthesize
from atmem_trainers.synthesis.dataset import _reject_benchmark_goal

SMALL_SCREENSHOTS = ObservationConfig(screenshot=True, max_side=64)


def synthesize_list(count=1, **options):
    return list(synthesize(count, levels=["V1"], **options))


def run_reference_policy(spec="NoteCashToExpenses", **settings):
    settings = EpisodeSettings(**settings)
    phone = open_environment(spec, seed=0)
    with Memory(":memory:") as memory:
        policy = open_policy(phone, settings)
        return run_episode(phone, policy, memory.task("task"), settings=settings)


@pytest.fixture
def dataset(tmp_path):
    dataset = Dataset.create(tmp_path / "data", SMALL_SCREENSHOTS)
    dataset.add(synthesize_list(templates=["AddTask"], sight=SMALL_SCREENSHOTS))
    return dataset


def list_files(directory):
    return sorted(directory.rglob("*"))


def modify_row(dataset, change):
    [shard] = dataset.directory.glob("train/*")
    row = json.loads(gzip.decompress(shard.read_bytes()))
    change(row)
    shard.write_bytes(gzip.compress(json.dumps(row).encode()))


texts = st.text(max_size=8)
turns = st.builds(Turn, st.integers(1, 3), texts, st.none() | texts)
prompts = st.builds(
    Prompt,
    system=texts,
    goal=texts,
    history=st.lists(turns, max_size=3).map(tuple),
    view=st.none() | texts,
    screen=st.none() | texts,
    resumed=st.booleans(),
)


@given(st.lists(st.builds(Example, prompts, texts, st.booleans()), min_size=1, max_size=4))
def test_any_prompts_round_trip(steps):
    episode = Demonstration("id", steps)
    line = msgspec.json.encode(rows.encode_row(episode, None))
    assert (
        rows.decode_row(msgspec.json.decode(line, type=rows.EpisodeRow), "train", None) == episode
    )


def test_episodes_round_trip_in_order_with_their_config(tmp_path):
    episodes = synthesize_list(150, settings=PAPER)
    assert Dataset.create(tmp_path, settings=PAPER).add(episodes) == 150
    dataset = Dataset(tmp_path)
    assert (dataset.sight, dataset.settings) == (ObservationConfig(), PAPER)
    for split in ("train", "validation"):
        assert list(dataset.episodes(split)) == [e for e in episodes if e.split == split] != []


def test_a_screenshot_is_stored_once(tmp_path):
    episodes = synthesize_list(3, templates=["AddTask"], sight=SMALL_SCREENSHOTS)
    dataset = Dataset.create(tmp_path, SMALL_SCREENSHOTS)
    dataset.add(episodes)
    images = [step.prompt.image for episode in episodes for step in episode.steps]
    assert len(list(tmp_path.rglob("*.png"))) == len(set(images)) < len(images)
    assert list(dataset.episodes()) == episodes


def test_the_datasets_library_loads_it_even_if_a_column_begins_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    dataset = Dataset.create(tmp_path / "data", SMALL_SCREENSHOTS)
    dataset.add(synthesize_list(templates=["AddTask"], sight=SMALL_SCREENSHOTS, recoveries=0))
    dataset.add(
        synthesize_list(
            6, templates=["LikeSong", "NoteCashToExpenses"], sight=SMALL_SCREENSHOTS, recoveries=1
        )
    )
    dataset.add(synthesize_list(3, templates=["AddTask"], sight=SMALL_SCREENSHOTS, recoveries=1))
    loaded = datasets.load_dataset(str(dataset.directory), cache_dir=str(tmp_path / "cache"))
    assert set(loaded) == {"train", "validation"}
    for split, table in loaded.items():
        shards = sorted(dataset.directory.glob(f"{split}/*"))
        lines = b"".join(gzip.decompress(shard.read_bytes()) for shard in shards).splitlines()
        assert table.to_list() == list(map(json.loads, lines))


def test_adding_again_changes_nothing_and_adding_more_changes_the_fingerprint(dataset):
    before = dataset.compute_fingerprint()
    assert dataset.add(synthesize_list(templates=["AddTask"], sight=SMALL_SCREENSHOTS)) == 0
    assert dataset.compute_fingerprint() == before
    assert dataset.add(synthesize_list(2, templates=["AddTask"], sight=SMALL_SCREENSHOTS)) == 1
    assert dataset.compute_fingerprint() != before


def test_an_interruption_keeps_the_finished_episodes(tmp_path):
    def yield_then_interrupt():
        yield from synthesize_list(3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Dataset.create(tmp_path).add(yield_then_interrupt())
    assert len(Dataset(tmp_path).read_ids()) == 3


def test_a_trajectory_is_added_with_its_exact_prompts(tmp_path):
    dataset, trajectory = Dataset.create(tmp_path), run_reference_policy()
    assert dataset.add_runs(trajectory, trajectory, split="validation") == 1
    [episode] = dataset.episodes("validation")
    assert episode.steps == [Example(s.prompt, s.reply.text) for s in trajectory.steps]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_steps": 2}, "ended as step_limit"),
        ({"spec": "SmsDavidTodoToTasks"}, "SmsDavidTodoToTasks is a DataScope family"),
        ({"dialect": "snapshot"}, "system prompt is not the dataset's"),
        ({"view_in_system": True}, "system prompt is not the dataset's"),
    ],
)
def test_one_invalid_run_rejects_all_runs(tmp_path, settings, cause):
    dataset = Dataset.create(tmp_path)
    with pytest.raises(AtmemError, match=cause):
        dataset.add_runs(run_reference_policy(), run_reference_policy(**settings))
    assert dataset.is_empty


def test_goal_distinguishes_every_family_from_every_template():
    for name in FAMILIES:
        with pytest.raises(ValueError, match=name):
            _reject_benchmark_goal(open_environment(name, seed=0).goal)
    for name in TEMPLATES:
        _reject_benchmark_goal(open_environment(name, seed=0).goal)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "another --sees"),
        ({"sight": ObservationConfig(screenshot=True, max_side=128)}, "larger than --max-side 64"),
        ({"sight": SMALL_SCREENSHOTS, "settings": PAPER}, "system prompt is not the dataset's"),
    ],
)
def test_episodes_with_another_prompt_format_are_rejected(dataset, options, cause):
    before = list_files(dataset.directory)
    with pytest.raises(AtmemError, match=f"Cannot add LikeSong:V1#0 .*{cause}"):
        dataset.add(synthesize_list(templates=["LikeSong"], **options))
    assert list_files(dataset.directory) == before


def test_run_with_another_observation_config_is_rejected(dataset):
    with pytest.raises(AtmemError, match="another --sees"):
        dataset.add_runs(run_reference_policy())


def test_other_settings_are_refused_only_once_there_are_episodes(dataset, tmp_path):
    with pytest.raises(AtmemError, match="has screenshot=True, not False"):
        Dataset.create(dataset.directory)
    Dataset.create(tmp_path / "new", SMALL_SCREENSHOTS)
    assert Dataset.create(tmp_path / "new").sight == ObservationConfig()


def test_directory_with_other_files_is_not_modified(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(AtmemError, match="holds other files"):
        Dataset.create(tmp_path)
    with pytest.raises(AtmemError, match="is not a dataset"):
        Dataset(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda row: row.update(format=2, steps=None), "line 1 .* newer release"),
        (lambda row: row.update(turns=[]), "names a turn"),
        (lambda row: row["steps"][0].update(image="../secret.png"), r"steps\[0\].image"),
        (lambda row: row["steps"][0].pop("train"), "missing required field `train`"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(dataset, change, cause):
    modify_row(dataset, change)
    with pytest.raises(AtmemError, match=cause):
        list(dataset.episodes())


@pytest.mark.parametrize("pattern", ["train/*", "images/*/*", "manifest.json"])
@pytest.mark.parametrize("end", [-20, 0])
def test_error_names_a_truncated_file(dataset, pattern, end):
    path = next(dataset.directory.glob(pattern))
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(AtmemError, match=path.name):
        list(Dataset(dataset.directory).episodes())


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ('{"format": 2}', "newer release"),
        ('{"format": 1, "sight": {}, "settings": {"dialect": "Delta"}}', "json: dialect: Input"),
    ],
)
def test_a_bad_manifest_is_refused_in_one_line(tmp_path, manifest, cause):
    (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(AtmemError, match=rf"\A.*{cause}.*\Z"):
        Dataset(tmp_path)
