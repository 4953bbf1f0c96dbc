"""Writes a log of updates that are now refused or flagged, and the items at each of its versions.

Run it with the last release that wrote exports in format 1: python write_unfenced.py DIRECTORY.
"""

import json
import sys
import threading
from pathlib import Path

from atmem_sdk import Memory


def run_in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()


def reissue(id, holder):
    """Let the lease of `slow` on a new item expire, and give the item to `holder`."""
    operator.add({}, id=id)
    slow.update({"claim": {"id": id, "seconds": 1e-6}})
    operator.resolve(id, done=False)
    run_in_thread(holder.update, {"claim": {"id": id, "seconds": 300}})


with Memory(":memory:") as memory:
    operator, slow, fast = (memory.task("unfenced", run=run) for run in ("op", "slow", "fast"))
    assert slow.claim(key="empty") is None
    reissue("stale-skip", fast)
    slow.skip("stale-skip", "timed out")
    fast.finish("stale-skip")
    reissue("late", fast)
    fast.finish("late")
    slow.finish("late")
    reissue("late-first", fast)
    slow.finish("late-first")
    fast.finish("late-first")
    reissue("late-in-one-run", slow)
    slow.finish("late-in-one-run")
    operator.add({}, id="two-threads")
    slow.start("two-threads", key="first")
    run_in_thread(lambda: slow.start("two-threads", key="second"))
    run_in_thread(slow.finish, "two-threads")
    operator.add_many([{"id": "reclaimed"}, {"id": "untried"}], id_field="id")
    slow.reopen(slow.claim().id, "try again")
    assert slow.claim().id == "reclaimed"
    slow.finish("reclaimed")
    operator.add({}, id="skipped-by-resolver")
    slow.start("skipped-by-resolver")
    operator.resolve("skipped-by-resolver", done=False)
    operator.skip("skipped-by-resolver", "cancelled")
    slow.finish("skipped-by-resolver")
    reissue("stale-reopen", fast)
    fast.finish("stale-reopen")
    slow.reopen("stale-reopen", "no receipt")

    states = map(operator.at, range(operator.state.version + 1))
    rows = [{i.id: [i.status, i.reason, i.late] for i in state.items.values()} for state in states]
    directory = Path(sys.argv[1])
    (directory / "unfenced-1.jsonl").write_bytes(b"".join(operator.export()))
    (directory / "unfenced-1.json").write_text("[" + ",\n".join(map(json.dumps, rows)) + "]\n")
