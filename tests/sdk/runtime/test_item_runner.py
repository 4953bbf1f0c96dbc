import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, field_validator

from atmem_sdk import (
    AgentHandler,
    AsyncTask,
    EndpointError,
    Item,
    PermanentItemError,
    Refused,
    RetryableItemError,
    RetryPolicy,
    skip_item,
)

from .gateway import Gateway, abandon_attempt, wait_until


def test_a_run_finishes_every_item_and_a_second_run_repeats_none(run_items, task):
    gateway = Gateway()
    for _ in range(2):
        report = run_items(task, gateway.pay_item)
        assert (bool(report), str(report), report.stop_reason) == (True, "3 finished", "drained")
    assert (gateway.paid_ids, task.state.outcome) == (["0", "1", "2"], "all_finished")
    assert task.state.items["2"].result == "paid 12.50"


def test_the_report_counts_each_outcome(run_items, create_task):
    task = create_task(5)
    errors = {"1": PermanentItemError("closed"), "2": RetryableItemError(), "3": OSError("reset")}

    def handle_item(item):
        if item.id in errors:
            raise errors[item.id]
        if item.id == "4":
            task.skip(item.id, "duplicate")

    report = run_items(task, handle_item)
    assert str(report) == "1 finished, 2 failed, 1 skipped, 1 in doubt"
    assert (bool(report), report.last_error) == (False, "OSError: reset")
    assert task.state.outcome == "incomplete"
    task.resolve("3", done=True)
    assert not run_items(task, handle_item) and task.state.outcome == "some_failed"


def test_handlers_run_concurrently_up_to_the_limit(run_items, create_task):
    barrier, running_ids, running_counts = threading.Barrier(4), set(), []

    def handle_item(item):
        running_ids.add(item.id)
        barrier.wait(60)
        running_counts.append(len(running_ids))
        running_ids.remove(item.id)

    assert run_items(create_task(12), handle_item, max_concurrency=4)
    assert max(running_counts) == 4


def test_idle_workers_stay_for_the_items_that_a_handler_adds(run_items, create_task):
    task, barrier = create_task(1), threading.Barrier(3)

    def handle_item(item):
        if item.id == "0":
            time.sleep(0.05)
            task.add_many([{"number": id} for id in "abc"], id_field="number")
        else:
            barrier.wait(20)

    assert run_items(task, handle_item, max_concurrency=3).finished_count == 4


def test_an_async_handler_runs_from_the_sync_api_and_may_skip_its_item(task):
    async def handle_item(item):
        await AsyncTask(task).skip(item.id, "duplicate")

    assert str(task.run_items(handle_item, max_concurrency=2)) == "0 finished, 3 skipped"
    assert task.state.outcome == "some_skipped"


def test_the_rate_limit_spaces_the_attempts_of_all_workers(run_items, create_task):
    task = create_task(5)
    assert run_items(task, Gateway().pay_item, max_concurrency=3, max_items_per_second=50)
    start_times = [entry.at for entry in task.history() if entry.update.begin]
    assert start_times[-1] - start_times[0] >= 4 / 50 - 0.005


def test_a_retried_item_goes_behind_the_others_and_its_backoff_doubles(run_items, create_task):
    task, handled_ids = create_task(retry_policy=RetryPolicy(3, backoff_seconds=0.03)), []

    def handle_item(item):
        handled_ids.append(item.id)
        if item.id == "0" and item.failure_count < 2:
            raise RetryableItemError

    assert run_items(task, handle_item) and handled_ids == ["0", "1", "2", "0", "0"]
    times = [e.at for e in task.history() if any(p.id == "0" for p in e.update.begin)]
    assert times[1] - times[0] >= 0.03 and times[2] - times[1] >= 0.06


def test_consecutive_errors_stop_the_run(run_items, create_task):
    def handle_item(item):
        if item.id != "2":
            raise StopIteration

    report = run_items(create_task(10), handle_item, max_consecutive_errors=3)
    assert (str(report), report.stop_reason) == ("1 finished, 5 in doubt, 4 remaining", "errors")


def test_verify_settles_the_attempts_of_a_dead_process_and_of_this_run(run_items, task):
    gateway = Gateway(TimeoutError())
    gateway.paid_ids.append("0")
    abandon_attempt(task, "0")
    abandon_attempt(task, "1")
    assert run_items(task, gateway.pay_item, verify=gateway.is_paid, max_concurrency=2)
    assert sorted(gateway.paid_ids) == ["0", "1", "2"]


def test_a_verify_that_raises_is_called_once_for_an_attempt(run_items, task):
    verified_items = []
    abandon_attempt(task, "0")
    report = run_items(task, Gateway().pay_item, verify=verified_items.append, max_concurrency=3)
    assert (str(report), len(verified_items)) == ("2 finished, 1 in doubt", 1)


def test_a_tool_s_verify_checks_a_handler_that_died_before_it_called_the_tool(run_items, task):
    gateway = Gateway()
    pay = task.bind_tool(gateway.pay, id_argument="number", verify=gateway.is_paid)
    abandon_attempt(task, "0")
    assert run_items(task, lambda item: pay(item.id)) and gateway.paid_ids == ["0", "1", "2"]


def test_only_the_bound_tool_finishes_an_item(run_items, task):
    pay = task.bind_tool(Gateway().pay, id_argument="number")
    report = run_items(task, lambda item: pay("0"))
    assert str(report) == "1 finished, 2 in doubt" and "without calling" in report.last_error


def test_a_run_waits_for_another_worker_s_attempt(run_items, task, restarted_task):
    gateway = Gateway()

    def fail_last(item):
        wait_until(lambda: task.state.counts.finished == 2)
        stop_event.set()
        raise RetryableItemError

    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        other_run = executor.submit(restarted_task.run_items, fail_last, stop_event=stop_event)
        wait_until(lambda: task.state.items["0"].attempt_token)
        assert run_items(task, gateway.pay_item)
    assert (gateway.paid_ids, other_run.result().stop_reason) == (["1", "2", "0"], "interrupted")


@pytest.mark.parametrize("error_type", [ValueError, KeyError])
def test_an_invalid_item_fails_and_does_not_block_the_others(run_items, create_task, error_type):
    rejected_ids = set()

    class Invoice(BaseModel):
        number: str
        amount: str

        @field_validator("number")
        @classmethod
        def validate_number(cls, number):
            if number in rejected_ids:
                raise error_type("closed account")
            return number

    task, gateway = create_task(6, item_type=Invoice), Gateway()
    rejected_ids.update("0235")
    assert task.claim().id == "1"
    assert task.bind_tool(gateway.pay, id_argument="number")("2").code == "attempt_failed"
    task.unbind_tool("pay")
    abandon_attempt(task, "5")
    report = run_items(task, gateway.pay_item, verify=gateway.is_paid)
    assert (str(report), gateway.paid_ids) == (
        "1 finished, 3 failed, 1 in doubt, 1 remaining",
        ["4"],
    )
    assert all("closed account" in item.error for item in task.list_failed() + task.in_doubt())


@pytest.mark.parametrize(
    "options",
    [{"max_concurrency": 0}, {"max_concurrency": 1.5}, {"lease_seconds": 1e12}, {"workers": 2}],
)
def test_an_invalid_option_is_named(task, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        task.run_items(print, **options)


def test_cancelling_a_run_records_every_running_attempt(create_task):
    task = create_task(6)

    async def cancel_run(handler, started_ids):
        run = asyncio.create_task(AsyncTask(task).run_items(handler, max_concurrency=3))
        await asyncio.to_thread(wait_until, lambda: len(started_ids) == 3)
        run.cancel()
        await asyncio.sleep(0.01)
        is_cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await run

    def block(item):
        blocked_ids.append(item.id)
        is_cancelled.wait(60)

    async def sleep(item):
        sleeping_ids.append(item.id)
        await asyncio.sleep(60)

    blocked_ids, sleeping_ids, is_cancelled = [], [], threading.Event()
    asyncio.run(cancel_run(block, blocked_ids))
    assert task.state.counts.finished == 3 and not task.in_doubt()
    asyncio.run(cancel_run(sleep, sleeping_ids))
    assert [item.id for item in task.in_doubt()] == ["3", "4", "5"]


def test_an_agent_takes_each_batch_through_all_steps_in_one_conversation(run_items, create_task):
    task, batches, calls = create_task(5), [], []

    def reserve(item: Item):
        calls.append(f"reserve {item.id}")

    def pay(item: Item):
        calls.append(f"pay {item.id}")

    tools = [task.bind_tool(f, id_argument="number", step=f.__name__) for f in (reserve, pay)]

    def run_agent(conversation):
        batches.append(ids := conversation.list_open_ids())
        assert "Call reserve, then pay" in conversation.prompt
        assert "4" in ids or tools[0]("4").code == "unknown_item"
        for tool in tools:
            assert conversation.list_open_ids() == ids
            for id in ids:
                tool(id)

    assert run_items(task, AgentHandler(run_agent, batch_size=2))
    assert batches == [["0", "1"], ["2", "3"], ["4"]] and len(calls) == len(set(calls)) == 10


def test_an_agent_may_skip_and_an_item_that_it_ignores_fails(run_items, task):
    pay = task.bind_tool(Gateway().pay, id_argument="number")

    def run_agent(conversation):
        assert skip_item("9", "unknown").code == "unknown_item"
        pay("0"), skip_item("0", "too late"), skip_item("1", "duplicate"), skip_item("2", " ")
        return "All done."

    report = run_items(task, AgentHandler(run_agent, batch_size=3))
    assert (str(report), report.last_error) == ("1 finished, 1 failed, 1 skipped", None)
    [item] = task.list_failed()
    assert item.failure_count == 3 and item.error.endswith("All done.")


def test_an_agent_that_dies_outside_a_tool_leaves_nothing_in_doubt(run_items, task):
    def run_agent(conversation):
        if errors:
            raise errors.pop()
        pay(conversation.items[0].id)

    errors, handler = [KeyError(), EndpointError("unreachable")], AgentHandler(run_agent)
    with pytest.raises(Refused, match="bind_tool first"):
        run_items(task, handler)
    pay = task.bind_tool(Gateway().pay, id_argument="number")
    abandon_attempt(task, "1", kind="reservation")
    with pytest.raises(EndpointError):
        run_items(task, handler)
    assert not task.in_doubt() and task.state.items["0"].failure_count == 0
    assert run_items(task, handler)


def test_an_item_that_awaits_approval_is_handled_by_a_later_run(run_items, task):
    gateway = Gateway()
    pay = task.bind_tool(gateway.pay, id_argument="number", requires_approval=True)
    handler = AgentHandler(lambda conversation: pay(conversation.items[0].id))
    assert str(run_items(task, handler)) == "0 finished, 3 awaiting approval"
    task.approve_item("1")
    assert (run_items(task, handler).finished_count, gateway.paid_ids) == (1, ["1"])


def test_progress_goes_to_standard_error(task, capsys):
    task.run_items(Gateway().pay_item, show_progress=True)
    captured = capsys.readouterr()
    assert not captured.out and "2/3: 2 finished, 0 failed, 0 skipped." in captured.err


PROGRAM = """
import asyncio, json, sys
from atmem_sdk import Memory

def handle_item(item):
    print(item.id, flush=True)
    sys.stdin.readline()

async def ahandle_item(item):
    await asyncio.to_thread(handle_item, item)

task = Memory(sys.argv[1], sync=False).task(sys.argv[2])
report = task.run_items(ahandle_item if sys.argv[3] == "True" else handle_item)
print(json.dumps([str(report), report.stop_reason]))
"""


def start_program(database_url, task, is_async):
    command = [sys.executable, "-c", PROGRAM, database_url, task.name, str(is_async)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_sigint_lets_the_running_handler_finish_and_starts_no_other(database_url, task, is_async):
    with start_program(database_url, task, is_async) as process:
        assert process.stdout.readline() == "0\n"
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    assert json.loads(output) == ["1 finished, 2 remaining", "interrupted"]


def test_several_processes_share_a_task(database_url, create_task):
    task = create_task(200)
    processes = [start_program(database_url, task, is_async) for is_async in (False, True, False)]
    handled_ids = [process.stdout.readline().strip() for process in processes]
    for process in processes:
        process.stdin.close()
    for process in processes:
        with process:
            *ids, report = process.stdout.read().splitlines()
        assert json.loads(report) == ["200 finished", "drained"]
        handled_ids += ids
    assert sorted(handled_ids) == sorted(task.state.items)
