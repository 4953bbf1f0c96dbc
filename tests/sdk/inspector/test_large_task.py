import pytest
from playwright.sync_api import expect

ITEM_COUNT = 100_000


@pytest.fixture(scope="module")
def large_task(service):
    task = service.memory.task("large")
    rows = [{"id": n, "email": f"user{ITEM_COUNT - n}@example.com"} for n in range(ITEM_COUNT)]
    task.add_many(rows, id_field="id")
    task.update({"skip": [{"id": str(n), "reason": f"Bounced {n}"} for n in range(70_000, 71_000)]})
    task.update({"finish": [str(n) for n in range(30_000)]})
    return task


@pytest.fixture(scope="module")
def token(service, large_task):
    return service.create_token(service.memory.namespace)


@pytest.fixture(autouse=True)
def assert_bounded_size(page):
    """Assert that response sizes and the DOM size are independent of the item count."""
    sizes = []
    page.on("response", lambda response: sizes.append(int(response.headers["content-length"])))
    yield
    assert max(sizes) < 50_000
    assert page.locator("*").count() < 2000


def test_items_are_paged_and_searched_by_the_server(page, open_page):
    open_page(task="large")
    ids = page.get_by_role("rowheader")
    for link, start in [("Next", 50), ("Last", 99_950), ("Previous", 99_900)]:
        page.get_by_role("link", name=link).click()
        expect(ids).to_have_text([str(n) for n in range(start, start + 50)])
    expect(page.get_by_label("Pages")).to_contain_text("99,901–99,950 of 100,000")
    page.get_by_role("searchbox").fill("USER17@")
    expect(ids).to_have_text(["99983"])
    page.get_by_role("searchbox").fill("99")
    expect(page.get_by_text("exactly this ID")).to_have_text("One item has exactly this ID: 99")


def test_search_results_are_refreshed(page, open_page, large_task, get_row):
    open_page(task="large", q="user5@")
    expect(get_row("99995")).to_contain_text("Remaining")
    large_task.observe({"start": ["99995"]})
    expect(get_row("99995")).to_contain_text("In doubt")


def test_large_step_is_truncated_in_the_timeline(page, open_page):
    open_page(task="large", tab="timeline", before=4)
    expect(page.locator(".change")).to_have_text(
        [
            "Finished 30,000 items: 0, 1, 2, 3, 4 and 29,995 more",
            *[f"Skipped {n}: Bounced {n}" for n in range(70_000, 70_005)],
            "Skipped 995 more items",
            "Added 100,000 items: 0, 1, 2, 3, 4 and 99,995 more",
        ]
    )


def test_item_history_shows_the_skip_reason(page, open_page):
    open_page(task="large", item="70500")
    expect(page.locator(".change")).to_have_text(
        ["Skipped it: Bounced 70500", "Added it with id: 70500, email: user29500@example.com"]
    )
