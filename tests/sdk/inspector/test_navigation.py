import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from atmem_sdk import Memory
from atmem_sdk.files import export_csv
from atmem_sdk.store import tables


def click_link(page, name):
    page.get_by_role("link", name=name).click()


def test_tasks_are_paged_and_searched(page, open_page, memory):
    for number in range(105):
        memory.task(f"job-{number:03}")
    open_page()
    names = page.get_by_role("listitem").get_by_role("link")
    for link, start, end in [("Next", 50, 100), ("Next", 100, 105), ("Previous", 50, 100)]:
        click_link(page, link)
        expect(names).to_have_text([f"job-{number:03}" for number in range(start, end)])
    page.get_by_role("searchbox").fill("b-007")
    expect(names).to_have_text(["job-007"])


def test_task_list_updates_its_progress(page, open_page, invoices_task):
    open_page()
    expect(page.get_by_role("listitem")).to_contain_text("1 of 5 finished, 1 skipped")
    invoices_task.finish("remaining")
    expect(page.get_by_role("listitem")).to_contain_text("2 of 5 finished")
    click_link(page, "1 in doubt")
    expect(page.get_by_role("rowheader")).to_have_text(["doubted"])


def test_corrupt_task_is_reported_and_other_tasks_are_listed(
    page, open_page, memory, invoices_task, service
):
    with Memory(service.path, namespace=memory.namespace) as writer:
        uid = writer.task("broken", goal="Be damaged").uid
    with sa.create_engine(f"sqlite:///{service.path}", poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.update(tables.log).where(tables.log.c.task == uid).values(entry=b"?"))
    open_page()
    expect(page.get_by_role("listitem")).to_contain_text(["Unreadable", "1 of 5 finished"])
    click_link(page, "broken")
    expect(page.get_by_role("alert")).to_contain_text("damaged")


def test_a_task_shows_its_goal_phase_constraints_and_sources(
    page, open_page, invoices_task, get_row
):
    invoices_task.update({"constraints": ["Never pay twice"], "sources": ["inbox", "scans", "old"]})
    open_page(task="invoices", tab="sources")
    expect(page.get_by_role("main")).to_contain_text("Phase: harvestPay the invoices")
    skip = [{"id": "old", "reason": "Last year's"}]
    invoices_task.observe({"constraints": ["No slashes"], "read": ["inbox"], "skip_sources": skip})
    for title, constraint in [
        ("from the caller", "Never pay twice"),
        ("by the model", "No slashes"),
    ]:
        expect(page.get_by_role("region", name=title).get_by_role("listitem")).to_have_text(
            [constraint]
        )
    expect(get_row("old").get_by_role("cell")).to_have_text(["Skipped", "Last year's"])
    click_link(page, "Unread 1")
    expect(page.get_by_role("rowheader")).to_have_text(["scans"])


def test_back_button_restores_the_search_filter_and_item(page, open_page, invoices_task):
    open_page()
    click_link(page, "invoices")
    ids, search = page.get_by_role("rowheader"), page.get_by_label("Search IDs")
    search.press_sequentially("ED", delay=250)
    expect(ids).to_have_count(4)
    click_link(page, "Skipped 1")
    expect(ids).to_have_text(["skipped"])
    ids.get_by_role("link").click()
    page.reload()
    expect(page.get_by_role("dialog", name="Item skipped")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.go_back()
    expect(ids).to_have_count(4)
    expect(search).to_have_value("ED")
    page.go_back()
    expect(ids).to_have_count(5)
    expect(search).to_have_value("")
    page.go_back()
    expect(page).to_have_title("Tasks · atmem")


def test_late_filter_lists_items_that_finished_late(page, open_page, invoices_task):
    other = invoices_task.new_run()
    other.resolve("doubted", done=False)
    other.claim()
    invoices_task.finish("doubted")
    open_page(task="invoices", stage="late")
    expect(page.get_by_role("rowheader")).to_have_text(["doubted"])
    click_link(page, "doubted")
    expect(page.get_by_role("dialog")).to_contain_text("may have been handled twice")


def test_view_tab_equals_the_task_view(page, open_page, memory):
    task = memory.task("rows")
    task.add_many([{"id": n, "note": f"<b>  {n}"} for n in range(300)], id_field="id")
    initial_view = task.view()
    task.observe({"start": ["7"]})
    open_page(task="rows", tab="view")

    def wait_for_view(text):
        page.wait_for_function("(t) => document.querySelector('pre')?.textContent === t", arg=text)

    assert task.view() != task.new_run().view()
    wait_for_view(task.view())
    page.get_by_label("Budget").fill("5")
    expect(page.get_by_role("alert")).to_contain_text("budget")
    page.get_by_label("Budget").fill("400")
    page.get_by_label("Look-up").fill("250")
    page.get_by_label("Dialect").select_option("snapshot")
    wait_for_view(task.view(400, dialect="snapshot", find="250"))
    page.get_by_label("As seen by").select_option(label="A new run")
    wait_for_view(task.new_run().view(400, dialect="snapshot", find="250"))
    click_link(page, "Timeline")
    click_link(page, "view after step 1")
    wait_for_view(initial_view)


def test_downloads_equal_the_sdk_exports(page, open_page, invoices_task):
    open_page(task="invoices")
    for label, name, chunks in [
        ("Download CSV", "invoices.csv", export_csv(invoices_task.new_run())),
        ("Download log", "invoices.jsonl", invoices_task.export()),
    ]:
        with page.expect_download() as download:
            page.get_by_role("button", name=label).click()
        assert download.value.suggested_filename == name
        assert download.value.path().read_bytes() == b"".join(chunks)


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ({"task": "missing"}, "no task"),
        ({"task": "invoices", "item": "missing"}, "no item"),
        ({"task": "invoices", "stage": "__proto__"}, "stage"),
        ({"task": "invoices", "tab": "constructor", "offset": "900"}, "None of 5"),
        ({"task": "invoices", "tab": "timeline", "before": "1"}, "No steps"),
        ({"task": "invoices", "tab": "view", "version": "99"}, "version"),
    ],
)
def test_invalid_route_shows_an_error(page, open_page, invoices_task, route, message):
    open_page(**route)
    expect(page.get_by_role("main")).to_contain_text(message)


def test_the_theme_follows_the_system_until_it_is_chosen(page, open_page):
    light, dark = "rgb(246, 247, 249)", "rgb(15, 17, 22)"
    page.emulate_media(color_scheme="dark")
    open_page()
    expect(page.locator("html")).to_have_css("background-color", dark)
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("background-color", light)


def test_no_page_overflows_a_mobile_viewport(page, open_page, memory):
    long_text = "w" * 400
    task = memory.task(long_text, goal=long_text, actor=long_text)
    task.update({"constraints": [long_text], "sources": [long_text]})
    task.add({long_text: long_text}, id=long_text)
    task.skip(long_text, long_text)
    page.set_viewport_size({"width": 360, "height": 640})
    tabs = [{"task": long_text, "tab": tab} for tab in ("", "sources", "timeline", "view")]
    for route, selector in zip(
        [{}, *tabs, {"task": long_text, "item": long_text}],
        [".tasks", "table.items", "table.sources", ".steps", "pre", "dialog .steps"],
        strict=True,
    ):
        open_page(**route)
        page.locator(selector).wait_for()
        get_overflows = (
            "(all) => all.map((each) => Math.max(each.scrollWidth - each.clientWidth, 0))"
        )
        assert set(page.locator("html, dialog").evaluate_all(get_overflows)) == {0}, selector


def test_backdrop_click_closes_the_drawer_but_a_drag_does_not(page, open_page, invoices_task):
    open_page(task="invoices", item="skipped")
    drawer = page.get_by_role("dialog")
    drawer.get_by_text("Paid by hand").first.hover()
    page.mouse.down()
    page.mouse.move(100, 300, steps=3)
    page.mouse.up()
    drawer.get_by_role("heading", name="Values").click()
    page.mouse.click(100, 300)
    expect(drawer).to_have_count(0)
