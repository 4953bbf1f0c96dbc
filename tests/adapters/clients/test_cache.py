"""The LRU cache that a session's threads share."""

import sys
from concurrent.futures import ThreadPoolExecutor

from atmem_adapters.clients.cache import LockedLruCache


def test_the_least_recently_read_entry_is_evicted():
    cache = LockedLruCache(2)
    cache.set("a", 1)
    cache.set("b", 2)
    cache.get("a")
    cache.set("c", 3)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_concurrent_evictions_raise_no_error():
    def access_keys(offset):
        for number in range(offset, offset + 5000):
            cache.set(str(number % 7), number % 7)
            assert cache.get(str(number % 5)) in (None, number % 5)
            cache.discard(str(number % 3))

    cache, interval = LockedLruCache(2), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(access_keys, range(4)))
    finally:
        sys.setswitchinterval(interval)
