"""An evaluation's output directory, with one result file and one replay file per episode."""

import gzip
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from atmem_datascope import files
from atmem_datascope.evaluation.plan import Trial
from atmem_datascope.phone import Tree
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action

FORMAT_VERSION = 1


class EpisodeMetrics(Struct, frozen=True, kw_only=True):
    """The metrics of one episode, as defined in docs/evaluation.md.

    A metric that the environment does not provide is None.
    """

    sr: float
    s_prog: float | None = None
    s_scope: float | None = None
    score: float
    success: bool
    missed: int | None = None
    wrong: int | None = None
    duplicates: int | None = None
    early_stops: bool | None = None
    steps: int
    refusals: int
    tasks_using_memory: bool
    steps_using_memory: float
    memory_length: float | None
    input_tokens: int
    cached_tokens: int | None
    output_tokens: int
    seconds: float


class EpisodeResult(Struct, frozen=True, kw_only=True):
    """The stored result of a trial. After an endpoint failure it has `failure` and no `metrics`."""

    format: int = FORMAT_VERSION
    key: Annotated[str, Meta(pattern=r"^[0-9a-f]+\Z")]
    task: str
    seed: int
    condition: str
    level: str | None = None
    ending: str
    failure: str | None = None
    metrics: EpisodeMetrics | None = msgspec.field(default=None, name="figures")
    tokens_estimated: bool = False


class ReplayFrame(Struct, omit_defaults=True):
    """The observation and the reply at one step. The last frame is the final state, with no reply.

    `image` is an index into the replay's `images`.
    """

    tree: Tree | None = None
    screen: str | None = None
    image: int | None = None
    memory: str | None = None
    reply: str | None = None
    action: Action | None = None
    message: str | None = None


class EpisodeReplay(Struct):
    format: int
    goal: str
    frames: list[ReplayFrame]
    images: list[bytes]


class _Manifest(Struct):
    format: int
    agent: dict[str, Any]


class ResultStore:
    """The stored episodes of one agent, for any tasks, seeds and conditions.

    Args:
        output_directory: The directory to create or reopen.
        agent: JSON data that identifies the agent.

    Raises:
        AtmemError: The directory contains unrelated files, or finished episodes of another agent or
            release.
    """

    def __init__(self, output_directory: Path, agent: Mapping[str, Any]) -> None:
        self.output_directory, path = output_directory, output_directory / "evaluation.json"
        requested = msgspec.json.decode(
            msgspec.json.encode({**agent, "release": version("atmem-sdk")})
        )
        if not path.is_file():
            files.require_empty_directory(output_directory, "evaluation")
        elif (
            stored := files.read_document(path, _Manifest, FORMAT_VERSION).agent
        ) != requested and self._has_finished_episodes():
            name = next(
                name
                for name in stored | requested
                if stored.get(name, ...) != requested.get(name, ...)
            )
            raise AtmemError(
                f"The episodes in {output_directory} were run with {name} {stored.get(name)!r}, "
                f"not {requested.get(name)!r}. Use another output directory."
            )
        files.write_atomic(path, msgspec.json.encode(_Manifest(FORMAT_VERSION, requested)))

    def _has_finished_episodes(self) -> bool:
        paths = self.output_directory.glob("episodes/[!.]*.json")
        return any(
            files.read_document(path, EpisodeResult, FORMAT_VERSION).metrics for path in paths
        )

    def load_result(self, trial: Trial) -> EpisodeResult | None:
        """Return the stored result of `trial`, or None if there is none."""
        path = self.output_directory / "episodes" / f"{trial.key}.json"
        return files.read_document(path, EpisodeResult, FORMAT_VERSION) if path.exists() else None

    def save_episode(self, result: EpisodeResult, replay: EpisodeReplay) -> None:
        """Write `replay` and then `result`, so that an interrupted write is run again."""
        compressed = gzip.compress(msgspec.json.encode(replay), 6, mtime=0)
        files.write_atomic(self._get_replay_path(result), compressed)
        path = self.output_directory / "episodes" / f"{result.key}.json"
        files.write_atomic(path, msgspec.json.encode(result))

    def read_compressed_replay(self, result: EpisodeResult) -> bytes | None:
        """Return the replay of `result` as gzipped JSON, or None if its file was deleted."""
        path = self._get_replay_path(result)
        with files.translate_file_errors(f"read {path}"):
            return path.read_bytes() if path.exists() else None

    def _get_replay_path(self, result: EpisodeResult) -> Path:
        return self.output_directory / "replays" / f"{result.key}.json.gz"
