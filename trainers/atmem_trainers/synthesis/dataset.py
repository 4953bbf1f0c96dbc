"""A directory of verified episodes, readable by the trainers and by the `datasets` library."""

import gzip
import hashlib
import io
from collections.abc import Iterable, Iterator
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import msgspec
from msgspec import Struct

from atmem_datascope import files
from atmem_datascope.dependencies import require_datascope_extra
from atmem_datascope.families import FAMILIES
from atmem_datascope.text_templates import parse_template
from atmem_sdk import AtmemError
from atmem_sdk.agent import EpisodeSettings, ObservationConfig, Prompt, Trajectory
from atmem_sdk.agent.prompt import build_system_prompt
from atmem_sdk.agent.settings import DEFAULT_SETTINGS, TEXT_ONLY
from atmem_trainers.synthesis.demonstration import Demonstration, Split, convert_recorded_run
from atmem_trainers.synthesis.rows import FORMAT_VERSION, EpisodeRow, decode_row, encode_row

if TYPE_CHECKING:
    import jinja2

MANIFEST_FILENAME = "manifest.json"
SPLITS: tuple[Split, ...] = get_args(Split)
_EPISODES_PER_SHARD = 64
_SplitStatistics = tuple[set[str | None], dict[str, int]]


class _DatasetManifest(Struct):
    format: int
    sight: dict[str, Any]
    settings: dict[str, Any]


class Dataset:
    """An existing dataset.

    Args:
        directory: The dataset's directory.

    Attributes:
        sight: The observation format of its prompts.
        settings: The episode settings of its prompts. Serve a model that is trained on the dataset
            with these and with `sight`.

    Raises:
        AtmemError: `directory` has no valid manifest.
    """

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory)
        path = self.directory / MANIFEST_FILENAME
        if not path.is_file():
            raise AtmemError(
                f"{directory} is not a dataset: it has no {MANIFEST_FILENAME}. Create one with "
                "`atmem-sdk synth`."
            )
        manifest = files.read_document(path, _DatasetManifest, FORMAT_VERSION)
        with files.translate_file_errors(f"read {path}"):
            self.sight = ObservationConfig.model_validate(manifest.sight)
            self.settings = EpisodeSettings.model_validate(manifest.settings)

    @classmethod
    def create(
        cls,
        directory: Path | str,
        sight: ObservationConfig = TEXT_ONLY,
        settings: EpisodeSettings = DEFAULT_SETTINGS,
    ) -> Self:
        """Create an empty dataset, or open an existing one with the same configuration.

        Args:
            directory: The dataset's directory.
            sight: The observation format of its prompts.
            settings: The episode settings of its prompts.

        Returns:
            The dataset.

        Raises:
            AtmemError: `directory` contains other files, or episodes with another configuration.
        """
        require_datascope_extra()
        path = Path(directory, MANIFEST_FILENAME)
        if not path.is_file():
            files.require_empty_directory(path.parent, "dataset")
        if not path.is_file() or cls(directory).is_empty:
            manifest = _DatasetManifest(FORMAT_VERSION, sight.model_dump(), settings.model_dump())
            files.write_atomic(path, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        dataset = cls(directory)
        requested = dict(sight) | dict(settings)
        for name, value in (*dataset.sight, *dataset.settings):
            if value != requested[name]:
                raise AtmemError(
                    f"The dataset in {directory} has {name}={value!r}, not {requested[name]!r}. "
                    "Use a new directory."
                )
        return dataset

    @property
    def is_empty(self) -> bool:
        """Whether the dataset has no episodes."""
        return not any(map(self._list_shards, SPLITS))

    def episodes(self, split: Split = "train") -> Iterator[Demonstration]:
        """Yield the episodes of `split` in a fixed order, loading one at a time.

        Raises:
            AtmemError: `split` is unknown, or a shard or an image is damaged.
        """
        for row in self._iter_rows(split):
            yield decode_row(row, split, cache(self._load_image))

    def read_ids(self) -> set[str]:
        """Return the IDs of the episodes in all splits."""
        return {row.id for split in SPLITS for row in self._iter_rows(split)}

    def compute_statistics(self) -> dict[str, dict[str, int]]:
        """Count the templates, episodes and steps of each split and of `all`."""
        statistics: dict[str, _SplitStatistics] = {
            split: _count_rows(self._iter_rows(split)) for split in SPLITS
        }
        (names, counts), (other_names, other_counts) = statistics.values()
        statistics["all"] = (
            names | other_names,
            {key: counts[key] + other_counts[key] for key in counts},
        )
        return {
            part: {"templates": len(names)} | counts for part, (names, counts) in statistics.items()
        }

    def compute_fingerprint(self) -> str:
        """Return a digest of the manifest and the shards."""
        paths = [
            self.directory / MANIFEST_FILENAME,
            *(path for split in SPLITS for path in self._list_shards(split)),
        ]
        return _compute_digest(
            "".join(_compute_digest(path.read_bytes()) for path in paths).encode()
        )

    def add(self, episodes: Iterable[Demonstration]) -> int:
        """Store the episodes whose IDs are new. Those before an error or an interrupt are kept.

        Args:
            episodes: The episodes to store.

        Returns:
            The number of episodes added.

        Raises:
            AtmemError: An episode's prompts do not match the dataset's `sight` and `settings`.
        """
        known_ids = self.read_ids()
        initial_count = len(known_ids)
        pending_rows: dict[Split, list[EpisodeRow]] = {split: [] for split in SPLITS}
        try:
            for episode in episodes:
                if episode.id not in known_ids:
                    with files.translate_file_errors(f"add {episode.id} to {self.directory}"):
                        self._validate_episode(episode)
                    known_ids.add(episode.id)
                    pending_rows[episode.split].append(encode_row(episode, self._store_image))
                if len(pending_rows[episode.split]) == _EPISODES_PER_SHARD:
                    self._write_shard(episode.split, pending_rows[episode.split])
        finally:
            for split, rows in pending_rows.items():
                self._write_shard(split, rows)
        return len(known_ids) - initial_count

    def add_runs(self, *runs: Trajectory | Path | str, split: Split = "train") -> int:
        """Add successful recorded runs. If any run is rejected, none is added.

        Args:
            runs: Trajectories, or paths of files that `atmem-sdk run --record` wrote.
            split: The split that receives them.

        Returns:
            The number of episodes added.

        Raises:
            AtmemError: A run failed, belongs to a DataScope family, or would be rejected by `add`.
        """
        for number, run in enumerate(runs, 1):
            run_label = f"run {number}" if isinstance(run, Trajectory) else run
            with files.translate_file_errors(f"add {run_label} to {self.directory}"):
                episode = convert_recorded_run(run)
                _reject_benchmark_goal(episode.steps[0].prompt.goal)
                self._validate_episode(episode)
        return self.add(convert_recorded_run(run, split) for run in runs)

    def _validate_episode(self, episode: Demonstration) -> None:
        for step in episode.steps:
            self._validate_prompt(step.prompt)

    def _validate_prompt(self, prompt: Prompt) -> None:
        require_datascope_extra()
        from PIL import Image

        sight, settings = self.sight, self.settings
        if (prompt.screen is not None, prompt.image is not None) != (sight.text, sight.screenshot):
            raise ValueError(f"it was made with another --sees than the dataset's ({sight})")
        size = Image.open(io.BytesIO(prompt.image)).size if prompt.image else (0, 0)
        if sight.shown_size(size) != size:
            raise ValueError(f"its screenshots are larger than --max-side {sight.max_side}")
        system = build_system_prompt(settings, sight, size, prompt.view is not None)
        if (prompt.system, prompt.view_in_system) != (system, settings.view_in_system):
            raise ValueError(
                "its system prompt is not the dataset's. Record it with this release and the "
                f"dialect, coordinates and other settings in {MANIFEST_FILENAME}"
            )

    def _list_shards(self, split: Split) -> list[Path]:
        if split not in SPLITS:
            raise AtmemError(f"There is no split {split!r}. Use {' or '.join(SPLITS)}.")
        return sorted((self.directory / split).glob("[!.]*.jsonl.gz"))

    def _iter_rows(self, split: Split) -> Iterator[EpisodeRow]:
        for path in self._list_shards(split):
            with files.translate_file_errors(f"read {path}"), gzip.open(path) as shard:
                if not shard.peek(1):
                    raise ValueError("it is empty")
                lines = iter(partial(shard.readline, files.MAX_DOCUMENT_BYTES + 1), b"")
                for line_number, line in enumerate(lines, 1):
                    if line.strip():
                        with files.translate_file_errors(f"read line {line_number} of {path}"):
                            row = files.decode_document(line, EpisodeRow, FORMAT_VERSION)
                        yield row

    def _write_shard(self, split: Split, rows: list[EpisodeRow]) -> None:
        """Write and clear `rows`. The digest in the filename separates concurrent writers."""
        if not rows:
            return
        lines = msgspec.json.Encoder().encode_lines(rows)
        name = f"{len(self._list_shards(split)):05}-{_compute_digest(lines)[:8]}.jsonl.gz"
        rows.clear()
        files.write_atomic(self.directory / split / name, gzip.compress(lines, 6, mtime=0))
        splits = [split for split in SPLITS if self._list_shards(split)]
        card = _load_card_template().render(splits=splits, settings=self.settings)
        files.write_atomic(self.directory / "README.md", card.encode())

    def _store_image(self, png: bytes) -> str:
        name = _get_image_path(png)
        if not (self.directory / name).exists():
            files.write_atomic(self.directory / name, png)
        return name

    def _load_image(self, name: str) -> bytes:
        with files.translate_file_errors(f"read {self.directory / name}"):
            png = (self.directory / name).read_bytes()
            if _get_image_path(png) != name:
                raise ValueError("it has changed since it was stored")
        return png


def _reject_benchmark_goal(goal: str) -> None:
    for family in FAMILIES.values():
        if parse_template(family.goal, goal, {}) is not None:
            raise ValueError(
                f"{family.name} is a DataScope family. Training on it contaminates the benchmark"
            )


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _get_image_path(png: bytes) -> str:
    digest = _compute_digest(png)
    return f"images/{digest[:2]}/{digest[2:]}.png"


@cache
def _load_card_template() -> "jinja2.Template":
    require_datascope_extra()
    import jinja2

    source = (resources.files(__package__) / "card.md.jinja").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, trim_blocks=True)
    return template


def _count_rows(rows: Iterable[EpisodeRow]) -> _SplitStatistics:
    counts = dict.fromkeys(("episodes", "steps", "trained_steps", "with_memory", "recoveries"), 0)
    templates = set()
    for row in rows:
        templates.add(row.template)
        counts["episodes"] += 1
        counts["steps"] += len(row.steps)
        counts["trained_steps"] += sum(step.train for step in row.steps)
        counts["with_memory"] += len({step.view for step in row.steps}) > 1
        counts["recoveries"] += row.fault is not None
    return templates - {None}, counts
