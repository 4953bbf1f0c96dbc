import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest

from atmem_sdk import Item, PermanentItemError, Refused, RetryableItemError, RetryPolicy, Update
from atmem_sdk.state import AttemptStart, limits

from .gateway import Gateway, abandon_attempt, wait_until


def test_a_call_finishes_its_item_once_and_stores_the_result(bind_tool, task, restarted_task):
    gateway = Gateway()
    pay = bind_tool(task, gateway.pay)
    assert pay("0", amount="12.50") == "paid 12.50"
    assert pay(number="0").code == "item_finished"
    item = restarted_task.state.items["0"]
    assert (gateway.paid_ids, item.status, item.result) == (["0"], "finished", "paid 12.50")


def test_an_unknown_or_malformed_id_is_refused_and_writes_nothing(bind_tool, task):
    gateway = Gateway()
    pay, version = bind_tool(task, gateway.pay), task.state.version
    assert {pay(id).code for id in ("00", " 0", "9", 9, "x" * 5000)} == {"unknown_item"}
    assert {pay(id).code for id in ("", None, True, 0.0, ["0"], "\ud800")} == {"invalid_argument"}
    assert pay().code == pay("0", fee=1).code == "invalid_argument"
    assert (gateway.paid_ids, task.state.version) == ([], version)
    assert pay(0) == "paid 12.50"


def test_each_stage_is_refused_with_its_code(bind_tool, create_task):
    task, gateway = create_task(7, retry_policy=RetryPolicy(backoff_seconds=600)), Gateway()
    pay = bind_tool(task, gateway.pay)
    task.new_run().claim()
    task.finish("1")
    task.skip("2", "duplicate")
    task.fail("3", "closed account")
    task.fail("4", "busy", retryable=True)
    abandon_attempt(task, "5")
    task.update({"request_approval": [{"id": "6", "tool": "pay"}]})
    notices = [pay(str(index)) for index in range(7)]
    stages = "held finished skipped failed in_backoff in_doubt awaiting_approval"
    assert [notice.code for notice in notices] == [f"item_{stage}" for stage in stages.split()]
    assert not gateway.paid_ids and not any("reopen" in notice for notice in notices)


def test_a_call_uses_its_own_worker_s_claim_and_no_other(task):
    pay, pinned = task.bind_tool(Gateway().pay, id_argument="number"), task.pin_worker()
    own_item, pinned_item = task.claim(), pinned.claim()
    assert pay(pinned_item.id).code == "item_held"
    assert pay(own_item.id) == "paid 12.50"
    assert pinned.bind_tool(Gateway().pay, id_argument="number")(pinned_item.id) == "paid 12.50"


def test_parallel_calls_for_one_item_have_one_effect(bind_tool, task, restarted_task):
    gateway, barrier = Gateway(), threading.Barrier(8)
    tools = [bind_tool(each, gateway.pay) for each in (task, restarted_task)] * 4

    def call_together(pay):
        barrier.wait(60)
        return [pay(id) for id in "012"]

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(call_together, tools))
    assert sorted(gateway.paid_ids) == ["0", "1", "2"]


def test_an_argument_must_equal_its_field_and_gets_the_item_s_spelling(bind_tool, create_task):
    task = create_task(**{"Due Date": "2027-03-01", "account": "007"})

    def pay(number, amount, due_date="2027-03-01", account="007", memo=""):
        return amount

    pay = bind_tool(task, pay)
    for arguments in (
        {"amount": "12.51"},
        {"amount": float("nan")},
        {"amount": object()},
        {"amount": ["\ud800"]},
        {"amount": None},
        {"account": 7},
        {"account": "7"},
        {"due_date": "2027-03-02"},
    ):
        assert pay("0", **{"amount": "12.50"} | arguments).code == "argument_mismatch"
    assert pay("0", "12.5", memo="any text") == "12.50"
    assert pay("1", 12.5, due_date=date(2027, 3, 1)) == 12.5
    assert pay("2", Decimal("12.500")) == Decimal("12.5")


def test_a_default_is_compared_like_an_argument_unless_it_is_none(bind_tool, create_task):
    def pay(number, currency="EUR", amount=None, **rest):
        return currency

    pay = bind_tool(create_task(currency="USD", payee="Acme"), pay)
    assert pay("0").code == pay("0", "USD", payee="Bolt").code == "argument_mismatch"
    assert pay("0", "USD", payee="Acme") == "USD"


@pytest.mark.parametrize("took_effect", [True, False])
def test_verify_settles_an_item_in_doubt(bind_tool, task, took_effect):
    gateway = Gateway(TimeoutError("no reply"))
    pay = bind_tool(task, gateway.pay, verify=gateway.is_paid)
    with pytest.raises(TimeoutError):
        pay("0")
    assert [item.error for item in task.in_doubt()] == ["TimeoutError: no reply"]
    gateway.paid_ids += ["0"] * took_effect
    assert getattr(pay("0"), "code", None) == ("verified_done" if took_effect else None)
    item = task.state.items["0"]
    assert (gateway.paid_ids, item.status, item.error) == (["0"], "finished", None)


@pytest.mark.parametrize("verify", [None, lambda item: None, lambda item: "no", lambda item: 1 / 0])
def test_an_item_stays_in_doubt_unless_verify_returns_a_boolean(bind_tool, task, verify):
    gateway = Gateway()
    pay = bind_tool(task, gateway.pay, verify=verify)
    abandon_attempt(task, "0", "pay")
    assert pay("0").code == pay("0").code == "item_in_doubt"
    assert ([item.id for item in task.in_doubt()], gateway.paid_ids) == (["0"], [])


def test_verify_does_not_answer_for_another_tool_s_attempt(bind_tool, task):
    def refund(number): ...

    gateway = Gateway()
    pay = bind_tool(task, gateway.pay, verify=gateway.is_paid)
    abandon_attempt(task, "0")
    assert pay("0") == "paid 12.50"
    bind_tool(task, refund)
    abandon_attempt(task, "1", "refund")
    assert (pay("1").code, gateway.paid_ids) == ("item_in_doubt", ["0"])


def test_the_answer_of_verify_is_dropped_if_the_item_changed_meanwhile(task, restarted_task):
    def verify(item):
        restarted_task.resolve("0", done=False)
        abandon_attempt(restarted_task, "0", "pay")
        return False

    gateway = Gateway()
    pay = task.bind_tool(gateway.pay, id_argument="number", verify=verify)
    abandon_attempt(task, "0", "pay")
    assert (pay("0").code, gateway.paid_ids) == ("item_in_doubt", [])


def test_a_running_call_is_renewed_and_is_never_verified(bind_tool, task):
    verified_items = []

    def pay(number):
        def list_renewals():
            return [entry for entry in task.history() if entry.update.renew]

        wait_until(lambda: len(list_renewals()) >= 4)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(tool, number).result().code

    tool = bind_tool(task, pay, lease_seconds=0.03, verify=verified_items.append)
    assert tool("0") in ("item_held", "item_in_doubt")  # A loaded machine may renew too late.
    assert (task.state.items["0"].status, verified_items) == ("finished", [])


def test_a_superseded_call_finishes_late_and_its_failure_is_ignored(bind_tool, task):
    operator = task.new_run()

    def pay(number):
        operator.skip(number, "stuck")
        operator.reopen(number, "try again")
        operator.update(Update(begin=[AttemptStart(number, 600)]))
        if number == "1":
            raise PermanentItemError("declined")

    pay = bind_tool(task, pay)
    pay("0"), pay("1")
    late_item, held_item = task.state.items["0"], task.state.items["1"]
    assert (late_item.status, late_item.late) == ("finished", True)
    assert (held_item.status, held_item.attempt_token, held_item.error) == ("remaining", 2, None)


def test_declared_errors_retry_or_fail_the_item(bind_tool, task):
    gateway = Gateway(*[RetryableItemError("busy")] * 3, PermanentItemError())
    pay = bind_tool(task, gateway.pay)
    assert [pay("0").code for _ in range(4)] == ["attempt_failed"] * 3 + ["item_failed"]
    assert pay("1").code == "attempt_failed"
    failures = [(item.id, item.error, item.failure_count) for item in task.list_failed()]
    assert failures == [("0", "busy", 3), ("1", "PermanentItemError", 1)]
    assert (task.retry_failed(), task.retry_failed()) == (2, 0)
    assert (pay("0"), task.state.items["0"].error) == ("paid 12.50", None)


@pytest.mark.parametrize(
    ("retry_after", "code"),
    [(600, "item_in_backoff"), ("600", "item_in_backoff"), (-1, None), ("Fri, 8 Jan", None)],
)
def test_retry_after_replaces_the_backoff_if_it_is_a_number(task, retry_after, code):
    gateway = Gateway(RetryableItemError("busy", retry_after))
    pay = task.bind_tool(gateway.pay, id_argument="number")
    assert pay("0").code == "attempt_failed"
    assert getattr(pay("0"), "code", None) == code


def test_the_idempotency_key_spans_attempts_and_processes(bind_tool, task, restarted_task):
    keys = []

    def pay(item: Item):
        keys.append(item.idempotency_key)
        if len(keys) <= 3:
            raise RetryableItemError

    first_tool, second_tool = bind_tool(task, pay), bind_tool(restarted_task, pay)
    first_tool("0"), second_tool("0"), first_tool("0")
    task.retry_failed()
    second_tool("0"), second_tool("1")
    task.reopen("0", "the payment bounced")
    first_tool("0")
    assert keys[:4] == [str(uuid.UUID(keys[0], version=4))] * 4
    assert len(set(keys)) == 3


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_any_result_finishes_the_item_and_is_returned_unchanged(bind_tool, create_task):
    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(100):
        deep = [deep]
    cases = [
        ({"on": date(2027, 3, 1), 1: (Decimal("1.50"),)}, {"on": "2027-03-01", "1": [1.5]}),
        (float("nan"), None),
        (False, False),
        ("\ud800\0", "\\ud800\0"),
        ("x" * 2 * limits.MAX_RESULT_BYTES, "x" * 10_000 + "... (truncated)"),
        (cycle, "[[...]]"),
        (deep, str(deep)),
        (10**5000, "<int>"),
        (Unprintable(), "<Unprintable>"),
    ]

    def pay(number):
        return cases[int(number)][0]

    task = create_task(len(cases))
    pay = bind_tool(task, pay)
    assert all(pay(str(index)) is result for index, (result, _) in enumerate(cases))
    assert [item.result for item in task.state.items.values()] == [stored for _, stored in cases]
    assert task.state.counts.finished == len(cases)


def test_a_function_that_returns_a_coroutine_does_not_finish_its_item(task):
    def pay(number):
        return asyncio.sleep(0)

    with pytest.raises(TypeError, match="async def"):
        task.bind_tool(pay, id_argument="number")("0")
    assert task.state.items["0"].status == "remaining"


def test_steps_run_once_and_in_order_with_their_own_keys(bind_tool, task):
    calls = []

    def reserve(item: Item):
        calls.append(item)
        raise TimeoutError

    def pay(item: Item):
        calls.append(item)
        return "receipt"

    reserve = bind_tool(task, reserve, step="reserve", verify=lambda item: True)
    pay = bind_tool(task, pay, step="pay", verify=lambda item: False)
    assert pay("0").code == "step_out_of_order"
    with pytest.raises(TimeoutError):
        reserve("0")
    assert pay("0").code == "step_out_of_order"
    assert [reserve("0").code, reserve("0").code] == ["verified_done", "step_finished"]
    assert task.state.items["0"].status == "remaining"
    assert pay("0") == task.state.items["0"].result == "receipt"
    assert task.state.items["0"].step_results == {"reserve": None, "pay": "receipt"}
    assert len(calls) == len({item.idempotency_key for item in calls}) == 2
    with pytest.raises(Refused, match="without a step"):
        task.update({"bind": [{"name": "refund", "id_argument": "number"}]})


def test_an_approval_survives_a_restart_and_covers_only_its_call(bind_tool, task, restarted_task):
    memos = []

    def pay(number, memo):
        memos.append(memo)

    first_tool = bind_tool(task, pay, requires_approval=True)
    assert [first_tool(id, "March").code for id in "012"] == ["approval_requested"] * 3
    assert first_tool("0", "April").code == "item_awaiting_approval"
    second_tool = bind_tool(restarted_task, pay, requires_approval=True)
    approval = restarted_task.list_awaiting_approval()[0].approval
    assert (approval.tool, approval.arguments) == ("pay", {"number": "0", "memo": "March"})
    restarted_task.approve_item("0")
    restarted_task.reject_item("1", reason="unknown payee")
    restarted_task.approve_item("2")
    restarted_task.amend("2", {"amount": "9000"})
    assert second_tool("0", "April").code == "argument_mismatch"
    assert second_tool("1", "March").code == "item_skipped"
    assert second_tool("2", "March").code == "approval_requested"
    assert not memos
    assert (second_tool("0", "March"), memos) == (None, ["March"])


def test_a_model_cannot_bypass_a_bound_tool(task):
    task.bind_tool(Gateway().pay, id_argument="number")
    task.skip("1", "duplicate")
    abandon_attempt(task, "2", "pay")
    state = task.state
    for update in (
        {"finish": ["0"]},
        {"start": ["0"]},
        {"reopen": [{"id": "2", "reason": "not paid"}]},
        {"skip": [{"id": "2", "reason": "unclear"}]},
        {"add": [{"id": "9", "values": {}}]},
        {"amend": [{"id": "0", "values": {"amount": "1"}}]},
        {"resolve": [{"id": "2", "done": False}]},
        {"unbind": ["pay"]},
        {"approve": ["0"]},
        {"expected_version": 0},
    ):
        assert task.observe(update).refusal_code == "not_permitted", update
    assert task.state == state
    for update in {"ask": "Which?"}, {"give_up": "No"}, {"skip": [{"id": "0", "reason": "paid"}]}:
        assert task.observe(update).refusal is None


def test_a_model_may_harvest_into_an_empty_task_and_write_what_the_caller_allows(create_task):
    task = create_task(0)
    pay = task.bind_tool(Gateway().pay, id_argument="number")
    for id in "ab":
        assert not task.observe({"add": [{"id": id, "values": {"payee": id}}]}).refusal
    assert pay("a") == "paid 12.50" and task.observe({"finish": ["b"]}).refusal
    task.bind_tool(Gateway().pay, id_argument="number", allow_model=["finish"])
    assert not task.observe({"finish": ["b"]}).refusal
    task.unbind_tool("pay")
    assert pay("b").code == "not_permitted"


def test_cancelling_a_running_call_leaves_its_item_in_doubt(task):
    async def cancel_call():
        async def pay(number):
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

        await task.bind_tool(pay, id_argument="number")("0")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_call())
    assert [item.error for item in task.in_doubt()] == ["CancelledError"]


def test_cancelling_a_call_before_its_function_starts_releases_the_item(task):
    async def pay(number):
        raise AssertionError

    async def cancel_repeatedly():  # As a cancel scope of anyio does.
        call = asyncio.create_task(task.bind_tool(pay, id_argument="number")("0"))
        await asyncio.sleep(0)
        while call.cancel():
            await asyncio.sleep(0)
        assert call.cancelled()

    asyncio.run(cancel_repeatedly())
    assert task.history()[-1].update.release == ["0"] and not task.in_doubt()
