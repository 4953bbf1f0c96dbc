"""Failed items, approvals and bound tools in the CLI."""

import json
import re

import pytest

from atmem_sdk import Memory, RetryPolicy
from atmem_sdk.state import ToolBinding


@pytest.fixture
def task(tmp_path):
    with Memory(tmp_path / "tasks.db", sync=False) as memory:
        task = memory.task("t", retry_policy=RetryPolicy(backoff_seconds=300))
        task.add_many([{"n": id} for id in "abcd"], id_field="n")
        yield task


@pytest.fixture
def run_command(cli, task):
    return lambda command, *arguments, **options: cli("tasks", command, "t", *arguments, **options)


def request_approval(task, id):
    task.update({"request_approval": [{"id": id, "tool": "pay", "arguments": {"to": "Acme"}}]})


def test_show_has_each_stage_with_its_result_error_steps_and_approval(run_command, task):
    task.update(
        {"bind": [{"name": step, "id_argument": "n", "step": step} for step in ("pay", "mail")]}
    )
    task.fail("a", "closed \x1b[2J")
    task.fail("b", "busy", retryable=True)
    task.update({"begin": [{"id": "c", "seconds": 300, "tool": "pay"}]})
    task.finish("c", result="receipt-1", attempt_token=1)
    request_approval(task, "c")
    task.finish("d", result=0)
    table = run_command("show").stdout
    assert "2 remaining (1 backoff, 1 awaiting approval), 1 finished, 0 skipped, 1 failed" in table
    for pattern in [
        "Bound tool pay: ID in n, step pay",
        r"a +failed, failures: 1 .* closed \\x1b\[2J",
        r"b +backoff, \d+ s left, failures: 1 .* busy",
        r'c +awaiting approval .* {"pay":"receipt-1"} +pay {"to":"Acme"}',
        r'd +finished +{"n":"d"} +0',
    ]:
        assert re.search(pattern, table), table
    output = json.loads(run_command("show", "--json", "--status", "awaiting-approval").stdout)
    assert [(item["id"], item["stage"]) for item in output["items"]] == [("c", "awaiting_approval")]
    assert (list(output["backoff"]), output["retry_policy"]["max_attempts"]) == (["b"], 3)
    assert '"error":"busy"' in run_command("log", "--item", "b").stdout


def test_failed_items_are_reported_until_they_are_retried(cli, run_command, task):
    task.update({"finish": ["a"], "fail": [{"id": id, "error": "closed"} for id in "bcd"]})
    completed = json.loads(run_command("complete", "--json", status=3).stdout)
    assert (completed["outcome"], completed["failed"]) == ("some_failed", 3)
    assert "some_failed" in cli("tasks", "list").stdout
    assert "complete, some failed" in run_command("show").stdout
    assert "'a': it is finished" in run_command("retry", "b", "a", status=1).stderr
    assert json.loads(run_command("retry", "b", "b", "--json").stdout) == {"retried_count": 1}
    assert "again: 2." in run_command("retry").stdout
    task.update({"finish": ["b", "c", "d"]})
    assert run_command("complete").stdout == "'t' is complete.\n"


def test_an_operator_approves_and_rejects_calls(run_command, task):
    for id in "ab":
        request_approval(task, id)
    assert '{"to":"Acme"}' in run_command("approve", "a").stdout
    run_command("reject", "b", "--reason", "wrong payee")
    items = task.state.items
    assert (items["a"].approval.is_approved, items["b"].reason) == (True, "wrong payee")


def test_each_command_refuses_an_item_that_changed_after_the_expected_version(run_command, task):
    version = task.state.version
    task.fail("a", "closed")
    with_reason = [[command, "a", "--reason", "why"] for command in ("skip", "reopen", "reject")]
    others = [["resolve", "a", "--done"], ["approve", "a"], ["retry", "a"], ["retry"]]
    for arguments in with_reason + others:
        refusal = run_command(*arguments, "--expected-version", version, status=1).stderr
        assert f"after the expected version {version}" in refusal


def test_a_tool_is_bound_and_unbound(run_command, task):
    options = "--id-argument", "n", "--step", "one", "--requires-approval", "--success-prefix", "OK"
    run_command("bind", "pay", *options)
    assert task.state.tools == (ToolBinding("pay", "n", "one", True, success_prefix="OK"),)
    assert "Its tools: ['pay']" in run_command("unbind", "pya", status=1).stderr
    run_command("unbind", "pay")
    assert task.state.tools == ()
