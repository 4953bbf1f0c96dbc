"""A thread-safe LRU cache, for the state that one agent's concurrent requests share."""

import threading
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class LockedLruCache(Generic[V]):
    def __init__(self, max_size: int) -> None:
        self._entries: LRUCache[str, V] = LRUCache(max_size)
        self._lock = threading.Lock()

    def get(self, key: str) -> V | None:
        with self._lock:
            return self._entries.get(key)

    def set(self, key: str, value: V) -> None:
        with self._lock:
            self._entries[key] = value

    def discard(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)
