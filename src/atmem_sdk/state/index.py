"""An immutable mapping that is built as fast as a dict, and extended in amortized constant time."""

from typing import Generic, TypeVar

from rpds import HashTrieMap

K = TypeVar("K")
V = TypeVar("V")


class PersistentIndex(Generic[K, V]):
    """A base dict that versions share, and a trie of later entries. A key keeps its first value."""

    __slots__ = ("_base", "_overlay")

    def __init__(self, base: dict[K, V], overlay: "HashTrieMap[K, V] | None" = None) -> None:
        self._base, self._overlay = base, overlay

    def get(self, key: K) -> V | None:
        value = self._base.get(key)
        return self._overlay.get(key) if value is None and self._overlay else value

    def with_entries(self, entries: dict[K, V]) -> "PersistentIndex[K, V]":
        """Return an index that also contains `entries`. A large overlay is merged into the base."""
        overlay: HashTrieMap[K, V] = self._overlay or HashTrieMap()
        if len(overlay) + len(entries) > len(self._base) // 8:
            return PersistentIndex(
                entries | dict(overlay.items()) | self._base if self._base else entries
            )
        return PersistentIndex(
            self._base, overlay.update({k: v for k, v in entries.items() if k not in overlay})
        )
