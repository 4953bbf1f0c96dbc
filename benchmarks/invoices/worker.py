"""The child process: runs the condition named by its argument on the `job.json` in its cwd."""

import sys
from pathlib import Path

import msgspec

from benchmarks.invoices.conditions import CONDITIONS
from benchmarks.invoices.job import Job

if __name__ == "__main__":
    CONDITIONS[sys.argv[1]](msgspec.json.decode(Path("job.json").read_bytes(), type=Job))
