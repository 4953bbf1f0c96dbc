import pytest
from playwright.sync_api import expect

from atmem_sdk.state import IdWithReason, Update


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


@pytest.fixture
def dialog(page, open_page, invoices_task):
    open_page(task="invoices")
    return page.locator("dialog:has(form)")


def test_each_stage_has_its_allowed_action_buttons(dialog, get_row):
    for id, actions in {
        "doubted": ["Resolve", "Skip"],
        "claimed": ["Skip"],
        "remaining": ["Skip"],
        "finished": ["Reopen"],
        "skipped": ["Reopen"],
    }.items():
        expect(get_row(id).get_by_role("button")).to_have_text(actions)


@pytest.mark.parametrize(
    ("resolution", "status"), [("done", "finished"), ("not done", "remaining")]
)
def test_resolving_an_item_records_the_actor_in_the_timeline(
    page, dialog, invoices_task, resolution, status
):
    page.get_by_role("link", name="doubted").click()
    drawer = page.get_by_role("dialog", name="Item doubted")
    click_button(drawer, "Resolve doubted")
    expect(dialog).to_contain_text("Run worker-1 claimed it, and the lease expired")
    click_button(dialog, "Resolve")
    expect(dialog.locator(":invalid:focus")).to_have_count(1)
    dialog.get_by_label(f"It was {resolution}").check()
    click_button(dialog, "Resolve")
    expect(drawer.get_by_role("listitem").first).to_contain_text(
        f"Resolved it as {resolution}on-call"
    )
    assert (invoices_task.state.items["doubted"].status, invoices_task.in_doubt()) == (status, [])


def test_crashed_worker_is_named_and_its_task_can_be_completed(page, open_page, memory):
    task = memory.task("last", run="r1", actor="pod-7")
    task.add({}, id="a")
    task.claim(lease=1e-6)
    open_page(task="last")
    click_button(page, "Resolve a")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("Run r1 of pod-7 claimed it")
    complete_button = page.locator("button", has_text="Mark complete")
    expect(complete_button).to_have_count(0)
    dialog.get_by_label("It was done").check()
    click_button(dialog, "Resolve")
    complete_button.click()
    expect(complete_button).to_have_count(0)
    assert (task.state.complete, task.history()[-1].actor) == (True, "on-call")


def test_skipping_needs_a_reason(page, dialog, invoices_task):
    version = invoices_task.state.version
    click_button(page, "Skip remaining")
    click_button(dialog, "Skip")
    expect(dialog.locator("textarea:invalid")).to_be_focused()
    dialog.get_by_label("Reason").fill("  ")
    click_button(dialog, "Skip")
    expect(dialog.get_by_role("alert")).to_contain_text("without a reason")
    dialog.get_by_label("Reason").fill("Cancelled")
    click_button(dialog, "Skip")
    expect(page.get_by_role("status")).to_have_text("Skipped remaining.")
    (entry,) = invoices_task.history(version)
    expected = Update(skip=[IdWithReason("remaining", "Cancelled")], expected_version=0)
    assert (entry.update, entry.actor) == (expected, "on-call")


def test_concurrent_change_shows_a_warning_and_refuses_the_action(page, dialog, invoices_task):
    click_button(page, "Skip remaining")
    page.keyboard.type("Cancel")
    invoices_task.finish("remaining")
    expect(dialog).to_contain_text("It is now finished.")
    page.keyboard.type("led")
    click_button(dialog, "Skip")
    expect(dialog.get_by_role("alert")).to_contain_text("changed after you opened this dialog")
    expect(dialog.get_by_label("Reason")).to_have_value("Cancelled")


def test_retry_after_a_dropped_response_is_idempotent(page, dialog, invoices_task):
    def drop_response(route):
        route.fetch()
        route.abort()

    page.route("**/task/reopen*", drop_response, times=1)
    click_button(page, "Reopen finished")
    dialog.get_by_label("Reason").fill("The bank sent it back")
    click_button(dialog, "Reopen")
    expect(dialog.get_by_role("alert")).to_contain_text("may or may not have been made")
    assert invoices_task.state.items["finished"].status == "remaining"
    invoices_task.finish("finished")
    click_button(dialog, "Reopen")
    expect(dialog).to_have_count(0)
    assert invoices_task.state.items["finished"].status == "finished"


def test_action_does_not_apply_to_a_recreated_task(page, dialog, memory):
    def recreate_task(route):
        memory.delete("invoices")
        memory.task("invoices").add({}, id="remaining")
        route.continue_()

    page.route("**/task/skip*", recreate_task)
    click_button(page, "Skip remaining")
    dialog.get_by_label("Reason").fill("Cancelled")
    with page.expect_response("**/task/skip*") as response_info:
        click_button(dialog, "Skip")
    assert response_info.value.status == 404
    expect(page.get_by_role("rowheader")).to_have_text(["remaining"])
    assert memory.task("invoices").state.items["remaining"].status == "remaining"


def test_item_can_be_found_and_reopened_by_keyboard(page, open_page, invoices_task, get_row):
    open_page()
    page.get_by_role("link", name="invoices").wait_for()
    for key in ("j", "Enter"):
        page.keyboard.press(key)
    get_row("skipped").wait_for()
    page.keyboard.type("/ed")
    expect(page.get_by_role("rowheader")).to_have_count(4)
    for key in ("Tab", "j", "j", "j", "k", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog", name="Item finished")).to_be_visible()
    page.keyboard.press("Escape")
    expect(get_row("finished").get_by_role("link")).to_be_focused()
    for key in ("Tab", "Enter", *"j/k", "Control+Enter"):
        page.keyboard.press(key)
    expect(get_row("finished").get_by_role("button")).to_have_text(["Skip"])
    expect(get_row("finished").locator(":focus")).to_have_count(1)
    assert invoices_task.state.items["finished"].reason == "j/k"
