"""Writes the tasks that test_stored.py expects. Run it once for each new format.

python write.py URL [EXPORT ATTEMPTS_EXPORT]. For Postgres, keep what
`pg_dump --inserts --no-owner` prints.
"""

import sys
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from atmem_sdk import Memory, RetryPolicy


class Invoice(BaseModel):
    number: str
    amount: Decimal


def write_attempts(memory):
    """Write a task that uses each key for attempts, and a fork, which stores a snapshot."""
    task = memory.task("attempts", retry_policy=RetryPolicy(2, 5, 60))
    ids = ["paid", "stepped", "failed", "requeued", "doubted", "waiting", "approved", "rejected"]
    task.add_many([{"n": id} for id in ids], id_field="n")
    pay = {"name": "pay", "id_argument": "n", "step": "pay", "requires_approval": True}
    mail = {"name": "mail", "id_argument": "n", "step": "mail", "success_prefix": "OK"}
    task.update({"bind": [pay | {"allow_model": ["add"]}, mail, mail | {"name": "unused"}]})
    task.unbind_tool("unused")

    def begin_attempt(id, **details):
        task.update({"begin": [{"id": id, "seconds": 300} | details]})
        return task.state.items[id].attempt_token

    for id, tool in [("paid", "pay"), ("paid", "mail"), ("stepped", "pay")]:
        task.finish(id, result={tool: Decimal("12.50")}, attempt_token=begin_attempt(id, tool=tool))
    task.fail("failed", "closed", attempt_token=begin_attempt("failed", tool="pay"))
    tokens = {"requeued": begin_attempt("requeued", kind="reservation")}
    task.update({"release": ["requeued"], "attempt_tokens": tokens})
    busy = {"id": "requeued", "error": "busy", "kind": "retryable", "retry_after_seconds": 0}
    task.update({"fail": [busy]})
    begin_attempt("doubted", tool="pay", kind="external_call", call_id="call-1")
    task.update({"fail": [{"id": "doubted", "error": "timeout", "kind": "in_doubt"}]})
    requests = [{"id": id, "tool": "pay", "arguments": {"n": id}} for id in ids[-3:]]
    task.update({"request_approval": requests})
    task.approve_item("approved", expected_version=task.state.version)
    task.reject_item("rejected", "too much")
    task.fork("snapshot")
    return task


def write_records(memory, task):
    """Write a tool-call record in each status, and a request of the thread named like `task`."""
    for call_key in "started", "blocked", "blocked":
        task.record_tool_call(call_key)
    task.pause_tool_call(task.record_tool_call("paused"))
    memory.assign_request(task.name, ["request-1", "请求"], 1)


with Memory(sys.argv[1]) as memory, Memory(sys.argv[1], namespace="acme") as acme:
    task = memory.task("march", goal="Reimburse March")
    task.update({"constraints": ["March only"], "sources": ["inbox", "lost.pdf", "drawer"]})
    task.add_many([{"n": n} for n in range(200)], id_field="n")
    task.add({"n": "007", "sum": Decimal("12.50"), "big": 2**70, "text": "\0王"}, id="odd")
    task.observe(
        '<task_memory>{"add": [{"id": "seen", "values": {"n": null}}], "read": ["inbox"], '
        '"skip_sources": [{"id": "lost.pdf", "reason": "empty"}], "phase": "execute"}</task_memory>'
    )
    task.amend("199", {"n": -1})
    task.skip("198", reason="paid already")
    task.start("197")
    for _ in range(100):
        task.finish(task.claim().id)
    task.claim(lease=0.001, key="claim-1")
    task.fork("early", version=3)
    typed = acme.task("typed", item_type=Invoice)
    typed.add(Invoice(number="007", amount=Decimal("9.00")), id="007")
    typed.finish("007")
    typed.complete()
    attempts = write_attempts(memory.in_namespace("attempts"))
    write_records(memory.in_namespace("attempts"), attempts)
    for path, exported in zip(sys.argv[2:], [task, attempts], strict=False):
        Path(path).write_bytes(b"".join(exported.export()))
