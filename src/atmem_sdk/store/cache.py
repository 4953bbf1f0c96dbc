"""The replicas that a process keeps: those that a handle refers to, and recently used ones."""

import threading
import weakref

from cachetools import LRUCache

from atmem_sdk.store.database import Database
from atmem_sdk.store.forking import RESET_LOCK_IN_CHILD
from atmem_sdk.store.log import TaskAddress, TaskLog
from atmem_sdk.store.replica import TaskReplica

MAX_CACHE_BYTES = 256 * 2**20
_MIN_ENTRY_BYTES, _MAX_ENTRY_BYTES = MAX_CACHE_BYTES // 4_096, MAX_CACHE_BYTES // 2


def _get_entry_bytes(replica: TaskReplica) -> int:
    return min(max(replica.size_bytes, _MIN_ENTRY_BYTES), _MAX_ENTRY_BYTES)


class ReplicaCache:
    """The replicas of one database, across all its namespaces."""

    def __init__(self, database: Database) -> None:
        self.database, self.lock = database, threading.RLock()
        self._referenced: weakref.WeakValueDictionary[TaskAddress, TaskReplica] = (
            weakref.WeakValueDictionary()
        )
        self._recent: LRUCache[TaskAddress, TaskReplica] = LRUCache(
            MAX_CACHE_BYTES, _get_entry_bytes
        )
        RESET_LOCK_IN_CHILD.add(self)

    def get_replica(self, address: TaskAddress) -> TaskReplica:
        """Return the task's shared replica, loading it if necessary."""
        replica = self._referenced.get(address) or self.load_replica(address)
        with self.lock:
            replica = self._recent[address] = self._referenced.setdefault(address, replica)
        return replica

    def load_replica(self, address: TaskAddress) -> TaskReplica:
        """Return a replica without caching it, for a single pass over many tasks."""
        return TaskReplica(TaskLog(self.database, address), self._update_size)

    def evict(self, address: TaskAddress) -> None:
        with self.lock:
            self._recent.pop(address, None)

    def _update_size(self, replica: TaskReplica) -> None:
        with self.lock:
            if self._recent.get(address := replica.log.address) is replica:
                self._recent[address] = replica
