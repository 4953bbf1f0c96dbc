"""Atomic checkpoints of the trained weights and the optimizer, for any number of processes."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from atmem_datascope import files
from atmem_trainers import distributed
from atmem_trainers.config import TrainConfig
from atmem_trainers.errors import TrainingError
from atmem_trainers.training.learner import Learner
from atmem_trainers.training.output_directory import write_directory_atomically

FORMAT_VERSION = 1
_PROGRESS_FILENAME = "progress.json"


class _ProgressRecord(msgspec.Struct):
    """The content of `progress.json`.

    Attributes:
        format: The format version.
        step_count: The number of optimizer steps taken.
        run_config: The flattened config keys that a resumed run must not change.
        base_fingerprint: The fingerprint of the model from which the run started.
    """

    format: int
    step_count: int = msgspec.field(name="steps")
    run_config: dict[str, Any] = msgspec.field(name="run")
    base_fingerprint: int | None = msgspec.field(name="origin", default=None)


class CheckpointStore:
    """The checkpoints of one run. Create it before loading the model, so that it fails early.

    Args:
        config: The run's config.
        data_fingerprint: The fingerprint of the training data.

    Raises:
        TrainingError: `config.output` contains another run, or a model without a checkpoint.
    """

    def __init__(self, config: TrainConfig, data_fingerprint: str = "") -> None:
        self._config, self._directory = config, config.output / "checkpoints"
        self._run_config = self._select_immutable_keys(
            config.model_dump(mode="json") | {"the data": data_fingerprint}
        )
        if checkpoint_paths := self._list_checkpoints():
            self._read_record(checkpoint_paths[-1])
        elif (model_directory := config.output / "model").exists():
            raise TrainingError(
                f"This run would replace {model_directory}. Choose another output directory."
            )

    def save_checkpoint(self, learner: Learner, step: int) -> None:
        """Save `learner` as the checkpoint of `step`, and delete the oldest checkpoints."""
        with (
            write_directory_atomically(self._directory / f"step-{step:08d}") as temporary_directory,
            _translate_checkpoint_errors("write", temporary_directory),
        ):
            dcp.save(_get_state_tensors(learner), checkpoint_id=temporary_directory)  # type: ignore[attr-defined]
            if distributed.get_rank() == 0:
                record = _ProgressRecord(
                    FORMAT_VERSION, learner.step_count, self._run_config, learner.base_fingerprint
                )
                (temporary_directory / _PROGRESS_FILENAME).write_bytes(msgspec.json.encode(record))
        if distributed.get_rank() == 0:
            for expired_path in self._list_checkpoints()[: -self._config.keep_checkpoints]:
                shutil.rmtree(expired_path)

    def restore_latest(self, learner: Learner) -> int:
        """Load the newest checkpoint into `learner`, and return its step, or 0 if none exists."""
        if not (checkpoint_paths := self._list_checkpoints()):
            return 0
        record = self._read_record(directory := checkpoint_paths[-1])
        if record.base_fingerprint not in (None, learner.base_fingerprint):
            raise TrainingError(
                f"{directory} belongs to a run that started from other weights than "
                f"{self._config.model.name} contains now. Choose another output directory."
            )
        with _translate_checkpoint_errors("read", directory):
            dcp.load(_get_state_tensors(learner), checkpoint_id=directory)  # type: ignore[attr-defined]
        learner.step_count = record.step_count
        learner.sync_model_weights()
        return int(directory.name.removeprefix("step-"))

    def _read_record(self, directory: Path) -> _ProgressRecord:
        record = files.read_document(
            directory / _PROGRESS_FILENAME, _ProgressRecord, FORMAT_VERSION
        )
        stored, current = self._select_immutable_keys(record.run_config), self._run_config
        if changed_keys := sorted(
            key for key in stored | current if stored.get(key) != current.get(key)
        ):
            raise TrainingError(
                f"{directory} belongs to a run that differs in: {', '.join(changed_keys)}. Undo "
                "the change to resume it, or choose another output directory."
            )
        return record

    def _select_immutable_keys(self, config_table: dict[str, Any]) -> dict[str, Any]:
        """Return the keys that a resumed run must not change.

        Only these are stored, because a server URL can contain a password.
        """
        mutable_prefixes = tuple(f"{key}." for key in self._config.MUTABLE_KEYS)
        return {
            key: value
            for key, value in _flatten_table(config_table)
            if not f"{key}.".startswith(mutable_prefixes)
        }

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self._directory.glob("step-" + "[0-9]" * 8))


def _get_state_tensors(learner: Learner) -> dict[str, Any]:
    """Return references to the learner's tensors, so that loading fills them in place."""
    tensors = {}
    for name, weight in learner.master_weights.items():
        state = learner.optimizer.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in range(2))
        tensors[name] = {"weight": weight.detach(), **state}
    return tensors


def _flatten_table(config_table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config_table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@contextmanager
def _translate_checkpoint_errors(operation: str, directory: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        UnpicklingError,
        CheckpointException,
    ) as error:
        raise TrainingError(f"Cannot {operation} the checkpoint {directory}: {error}") from error
