import time

from playwright.sync_api import expect

from atmem_sdk.store.database import Database


def test_expired_lease_is_shown_as_in_doubt_without_a_write(
    page, open_page, invoices_task, get_row, monkeypatch
):
    version = invoices_task.state.version
    open_page(task="invoices", item="claimed")
    expect(page.get_by_role("dialog")).to_contain_text("holds a lease that ends in 59 minutes")
    expect(get_row("claimed")).to_contain_text("Claimed")
    monkeypatch.setattr(Database, "now", lambda _: time.time() + 7200)
    expect(page.get_by_role("dialog")).to_contain_text("the lease expired 1 hour ago")
    expect(get_row("claimed")).to_contain_text("In doubt")
    assert invoices_task.state.version == version


def test_refresh_preserves_input_text_and_caret(page, open_page, invoices_task, get_row):
    open_page(task="invoices")
    search = page.get_by_role("searchbox")
    search.press_sequentially("remning")
    for _ in "ning":
        page.keyboard.press("ArrowLeft")
    expect(page.get_by_text("No item matches")).to_be_visible()
    invoices_task.finish("remaining")
    expect(page.get_by_role("link", name="Finished 2")).to_be_visible()
    page.keyboard.type("ai")
    expect(search).to_have_value("remaining")
    expect(get_row("remaining")).to_contain_text("Finished")


def test_selected_text_is_preserved_until_deselected(page, open_page, invoices_task, get_row):
    open_page(task="invoices", stage="remaining")
    get_row("remaining").get_by_role("cell", name="4").select_text()
    invoices_task.amend("remaining", {"amount": 5})
    expect(get_row("remaining").locator("[data-stale]")).to_have_text("4")
    invoices_task.finish("remaining")
    expect(page.get_by_text("No item matches")).to_be_visible()
    assert page.evaluate("getSelection().toString().trim()") == "4"
    page.get_by_role("heading", name="invoices").click()
    expect(get_row("remaining")).to_have_count(0)


def test_focus_moves_to_the_next_row_when_its_row_is_removed(
    page, open_page, invoices_task, get_row
):
    invoices_task.add({}, id="next")
    open_page(task="invoices", stage="remaining")
    get_row("remaining").get_by_role("link").focus()
    invoices_task.finish("remaining")
    expect(get_row("next").get_by_role("link")).to_be_focused()


def test_connection_error_is_shown_until_the_server_recovers(
    page, open_page, invoices_task, get_row, service
):
    open_page(task="invoices")
    get_row("remaining").wait_for()
    service.stop()
    try:
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached. This page is as of")
        expect(page.get_by_role("rowheader")).to_have_count(5)
        page.get_by_role("button", name="Download CSV").click()
        expect(page.get_by_text("The download failed")).to_be_visible()
        invoices_task.finish("remaining")
    finally:
        service.start()
    expect(get_row("remaining")).to_contain_text("Finished")
    expect(page.get_by_text("Trying again")).to_have_count(0)


def test_gateway_error_is_shown_as_a_connection_error(page, open_page, invoices_task, get_row):
    open_page(task="invoices")
    get_row("remaining").wait_for()
    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect(page.get_by_role("alert")).to_contain_text("status 502")
    expect(page.get_by_role("rowheader")).to_have_count(5)


def test_stale_response_does_not_replace_a_newer_one(page, open_page, invoices_task):
    pending_routes = []
    page.route("**/task/items?*find=skip*", lambda route: pending_routes.append(route))
    open_page(task="invoices")
    with page.expect_request("**/task/items?*find=skip*"):
        page.get_by_role("searchbox").fill("skip")
    page.get_by_role("searchbox").fill("doubt")
    expect(page.get_by_role("rowheader")).to_have_text(["doubted"])
    pending_routes[0].continue_()
    with page.expect_response("**/v1/task?*"):
        pass
    assert page.get_by_role("rowheader").all_inner_texts() == ["doubted"]


def test_idle_task_polls_only_its_summary(page, open_page, invoices_task, get_row):
    open_page(task="invoices")
    get_row("remaining").wait_for()
    paths = []
    page.on("request", lambda request: paths.append(request.url.split("v1/")[1].split("?")[0]))
    for _ in range(2):
        page.wait_for_event("response")
    assert set(paths) == {"task"}
