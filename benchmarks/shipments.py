"""The items that the benchmarks use: shipment records, generated at random in each run."""

import random
from collections.abc import Iterator
from typing import Any, TypeAlias

from atmem_sdk import Memory, Task

Row: TypeAlias = dict[str, Any]

_NAMES = ("Ødegård", "Nakamura", "O'Brien", "Żółw", "García", "Okafor", "Müller", "王", "Smith")
_SUFFIXES = ("Freight", "& Sons", "Trading Co.", "GmbH", "Logistics", "Imports")


def generate_shipments(count: int) -> Iterator[Row]:
    """Yield `count` rows of about 130 bytes of JSON, with unique random IDs."""
    rng = random.Random()
    for number in rng.sample(range(16**10), count):
        yield {
            "id": f"SH-{number:010X}",
            "consignee": f"{rng.choice(_NAMES)} {rng.choice(_SUFFIXES)} {rng.randrange(1000)}",
            "grams": rng.randrange(10**6),
            "duty": f"{rng.randrange(10**5) / 100:.2f}",
            "postcode": f"{rng.randrange(10**5):05d}",
            "fragile": rng.random() < 0.2,
        }


def create_task(
    memory: Memory, item_count: int, name: str = "shipments"
) -> tuple[Task[Any], list[str]]:
    """Create a task of `item_count` shipments, and return it with its item IDs in random order."""
    rows, task = list(generate_shipments(item_count)), memory.task(name)
    task.add_many(rows, id_field="id")
    return task, [row["id"] for row in random.sample(rows, item_count)]


def reopen_items(task: Task[Any], ids: list[str]) -> None:
    task.update({"reopen": [{"id": id, "reason": "to be timed again"} for id in ids]})
