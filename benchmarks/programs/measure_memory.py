"""Loads rows and prints the growth of the resident set. Its arguments are MODE ROWS_PATH URL.

The mode `dicts` keeps the rows in a list, `added` adds them to a task, and `opened` loads it.
"""

import gc
import json
import re
import sys
from pathlib import Path

import msgspec

from atmem_sdk import Memory


def read_memory_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


mode, rows_path, url = sys.argv[1:]
with Memory(url) as memory, Path(rows_path).open("rb") as lines:
    memory.task(mode).add({"grams": 1}, id="SH-1")
    rows = map(msgspec.json.decode, lines)  # msgspec shares the key strings between rows.
    initial_bytes = read_memory_bytes("VmRSS")
    if mode == "dicts":
        dicts = list(rows)
    else:
        task = memory.task("shipments")
        if mode == "added":
            task.add_many(rows, id_field="id")
        assert task.view() and all(item.values for item in task.state.items.values())
    gc.collect()
    resident_bytes, peak_bytes = read_memory_bytes("VmRSS"), read_memory_bytes("VmHWM")
    print(json.dumps({"held": resident_bytes - initial_bytes, "peak": peak_bytes - initial_bytes}))
