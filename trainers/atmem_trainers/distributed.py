"""Communication among the processes of a `torchrun` launch. It also works with one process."""

import atexit
import time
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from numpy.typing import NDArray

ValueT = TypeVar("ValueT")
_COLLECTIVE_TIMEOUT = timedelta(hours=4)


def _get_state() -> PartialState:
    return PartialState(cpu=not torch.cuda.is_available())


@cache
def _get_gloo_group() -> Any:
    """Return the group in which ranks wait for each other's episodes.

    That wait can exceed NCCL's timeout of ten minutes. If a process dies, its sockets close and the
    wait ends immediately.
    """
    group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
    atexit.register(_shut_down_gloo_group)
    return group


def _shut_down_gloo_group() -> None:
    """Stop Gloo's threads before the interpreter shuts down.

    They need the interpreter to free their last message, and otherwise hang or abort the process.
    This function never waits for another rank, which may have failed.
    """
    if dist.is_initialized():
        dist.destroy_process_group(_get_gloo_group())
    _get_gloo_group.cache_clear()
    # Only freeing a group joins its threads, and sharded weights or a traceback can still hold one.
    while any(map(_is_active_gloo_thread, Path("/proc/self/task").glob("*"))):
        time.sleep(0.001)


def _is_active_gloo_thread(thread_directory: Path) -> bool:
    try:
        _, name, state, *_ = (thread_directory / "stat").read_bytes().split()
    except OSError:  # The thread has exited.
        return False
    return name == b"(pt_gloo_runloop)" and state != b"S"


def get_rank() -> int:
    """Return this process's index, starting at 0."""
    return int(_get_state().process_index)


def get_world_size() -> int:
    """Return the number of training processes."""
    return int(_get_state().num_processes)


def get_device() -> torch.device:
    """Return this process's GPU, or the CPU."""
    is_gpu = torch.cuda.is_available()
    return torch.device("cuda", _get_state().local_process_index) if is_gpu else torch.device("cpu")


def copy_to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy `array` to `device`. A GPU copy uses pinned memory, and does not block."""
    if device.type != "cuda":
        return torch.tensor(array)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def gather_values(value: ValueT) -> list[ValueT]:
    """Return the `value` of every rank, in rank order."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, _get_gloo_group())
    return values


def sum_over_ranks(value: float) -> float:
    """Return the sum of every rank's `value`."""
    return sum(gather_values(value))


def wait_for_all_ranks() -> None:
    """Block until every rank has called this function."""
    gather_values(None)


def destroy_process_group() -> None:
    """End a successful launch. After a failure, NCCL would block here on the other ranks."""
    if dist.is_initialized():
        dist.destroy_process_group()
