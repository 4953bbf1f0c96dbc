"""Failed items, approvals, results and version conflicts."""

from decimal import Decimal

import pytest
from playwright.sync_api import expect

from atmem_sdk import RetryPolicy

MARKUP = "<img src=x onerror=alert(1)>"


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def request_approval(task, amount):
    arguments = {"amount": Decimal(amount), "memo": MARKUP}
    task.update({"request_approval": [{"id": "waiting", "tool": "mail", "arguments": arguments}]})


@pytest.fixture
def payments_task(memory):
    """Create a task with one item for each result of an attempt."""
    task = memory.task("payments", retry_policy=RetryPolicy(backoff_seconds=300))
    task.add_many([{"id": id} for id in ("paid", "failed", "backoff", "waiting")], id_field="id")
    task.update(
        {"bind": [{"name": step, "id_argument": "id", "step": step} for step in ("pay", "mail")]}
    )
    task.finish("paid", result={"sum": Decimal("12.50")})
    task.fail("failed", MARKUP)
    task.fail("backoff", "Busy", retryable=True)
    task.update({"begin": [{"id": "waiting", "seconds": 300, "tool": "pay"}]})
    task.finish("waiting", result="receipt-1", attempt_token=1)
    request_approval(task, "12.50")
    return task


@pytest.fixture
def dialog(page, open_page, payments_task):
    open_page(task="payments")
    return page.locator("dialog:has(form)")


def test_each_stage_is_counted_filtered_and_explained(page, dialog, get_row):
    label = "Finished 1, Failed 1, Awaiting approval 1, In backoff 1"
    expect(page.get_by_role("img", name=label)).to_be_visible()
    expect(page.get_by_label("Progress")).to_contain_text("pay (step pay), mail (step mail)")
    expect(get_row("paid")).to_contain_text('{"sum": 12.50}')
    for chip, id, actions, details in [
        ("Failed 1", "failed", ["Retry", "Skip"], f"after 1 unsuccessful attempt: {MARKUP}"),
        ("In backoff 1", "backoff", ["Skip"], "Backoff ends in"),
        ("Awaiting approval 1", "waiting", ["Approve", "Reject"], "Finished stepspayreceipt-1"),
        ("Finished 1", "paid", ["Reopen"], '"sum": 12.50'),
    ]:
        page.get_by_role("link", name=chip).click()
        expect(page.get_by_role("rowheader")).to_have_text([id])
        expect(get_row(id).get_by_role("button")).to_have_text(actions)
        get_row(id).get_by_role("link").click()
        expect(page.get_by_role("dialog")).to_contain_text(details)
        click_button(page, "Close")


def test_finished_tool_step_is_not_described_as_a_finished_item(page, open_page, payments_task):
    open_page(task="payments", item="waiting")
    changes = page.locator(".change.finished")
    expect(changes).to_have_text(["Finished an attempt on it with the result receipt-1"])


def test_an_approval_covers_only_the_arguments_that_the_dialog_showed(page, dialog, payments_task):
    click_button(page, "Approve waiting")
    expect(dialog.get_by_role("definition")).to_have_text(["12.50", MARKUP])
    payments_task.reopen("waiting", "Another amount")
    request_approval(payments_task, "9999")
    expect(dialog).to_contain_text("It changed while this was open.")
    click_button(dialog, "Approve")
    expect(dialog.get_by_role("alert")).to_contain_text("changed after you opened this dialog")
    assert not payments_task.state.items["waiting"].approval.is_approved
    click_button(dialog, "Cancel")
    page.reload()
    click_button(page, "Approve waiting")
    expect(dialog.get_by_role("definition").first).to_have_text("9999")
    click_button(dialog, "Approve")
    expect(page.get_by_role("status")).to_have_text("Approved waiting.")
    assert payments_task.state.items["waiting"].approval.is_approved


def test_reopen_is_refused_if_the_item_was_finished_again(page, dialog, payments_task):
    click_button(page, "Reopen paid")
    dialog.get_by_label("Reason").fill("It bounced")
    payments_task.reopen("paid", "It bounced")
    payments_task.finish("paid")
    click_button(dialog, "Reopen")
    expect(dialog.get_by_role("alert")).to_contain_text("changed after you opened this dialog")
    assert payments_task.state.items["paid"].status == "finished"


def test_failed_items_are_retried_singly_or_together(page, dialog, payments_task):
    click_button(page, "Retry all failed")
    payments_task.fail("backoff", "Closed")
    click_button(dialog, "Retry")
    expect(dialog.get_by_role("alert")).to_contain_text("An item failed after you opened")
    click_button(dialog, "Cancel")
    click_button(page, "Retry backoff")
    click_button(dialog, "Retry")
    expect(page.get_by_role("link", name="Failed 1")).to_be_visible()
    assert [item.id for item in payments_task.list_failed()] == ["failed"]
    click_button(page, "Retry all failed")
    click_button(dialog, "Retry")
    expect(page.get_by_role("status")).to_have_text("Queued a retry of 1 failed item.")
    assert payments_task.list_failed() == []


def test_only_a_task_in_which_everything_finished_is_shown_as_complete(page, dialog, payments_task):
    payments_task.finish("backoff")
    click_button(page, "Reject waiting")
    dialog.get_by_label("Reason").fill("Too much")
    click_button(dialog, "Reject")
    click_button(page, "Mark complete")
    expect(page.get_by_role("status")).to_contain_text("2 finished, 1 skipped, 1 failed")
    expect(page.locator(".heading .badge")).to_have_text("Ended with failures")
    page.get_by_role("link", name="← Tasks").click()
    badges = page.locator(".tasks .badge")
    expect(badges).to_have_text(["Ended with failures", "1 failed"])
    payments_task.finish("failed")
    expect(badges).to_have_text(["Ended with skips"])
    payments_task.update({"reopen": [{"id": "waiting", "reason": "Paid"}], "finish": ["waiting"]})
    expect(badges).to_have_text(["Complete"])
