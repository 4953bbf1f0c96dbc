"""The context that each benchmark receives: its scale, a scratch directory and empty databases."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

Metrics: TypeAlias = dict[str, Any]
"""The JSON-serializable return value of a benchmark."""

BACKENDS = ("SQLite", "Postgres")


@dataclass
class BenchmarkContext:
    """Resources shared by one run of the suite.

    Attributes:
        is_tiny: Whether the run is a smoke test with minimal sizes.
        scratch_directory: A temporary directory, which is removed after the run.
        exit_stack: Closed when the run ends.
    """

    is_tiny: bool
    scratch_directory: Path
    exit_stack: ExitStack

    def scale_count(self, count: int, tiny_count: int = 20) -> int:
        """Return `count`, limited to `tiny_count` in a smoke test."""
        return min(count, tiny_count) if self.is_tiny else count

    @contextmanager
    def create_database(self, backend: str) -> Iterator[str]:
        """Yield the URL of an empty, temporary database. `backend` is one of `BACKENDS`."""
        if backend == "Postgres":
            from benchmarks import postgres  # The training benchmarks do not need psycopg.

            with postgres.create_schema(self._postgres_url) as url:
                yield url
        else:
            path = self.scratch_directory / f"{uuid.uuid4().hex}.db"
            yield f"sqlite:///{path}"
            for file in self.scratch_directory.glob(f"{path.name}*"):
                file.unlink()

    @cached_property
    def _postgres_url(self) -> str:
        from benchmarks import postgres

        return self.exit_stack.enter_context(postgres.run_server())


def run_on_each_backend(
    measure: Callable[[BenchmarkContext, str], Metrics],
) -> Callable[[BenchmarkContext], Metrics]:
    """Decorate a benchmark of one backend, so that it returns its metrics for each backend."""
    return lambda context: {backend: measure(context, backend) for backend in BACKENDS}
