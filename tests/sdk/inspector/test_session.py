import pytest
from playwright.sync_api import expect


def submit_token(page, text):
    page.get_by_label("Token", exact=True).fill(text)
    page.keyboard.press("Enter")


def get_heading(page):
    return page.get_by_role("heading", level=1)


def test_sign_in_link_leaves_no_token_in_urls_or_local_storage(page, open_page, token):
    urls = []
    page.on("request", lambda request: urls.append(request.url.partition("#")[0]))
    open_page()
    expect(page.get_by_text("no tasks yet")).to_be_visible()
    page.reload()
    expect(get_heading(page)).to_have_text("Tasks")
    urls += page.evaluate("navigation.entries().map((entry) => entry.url)")
    assert token not in str([*urls, page.evaluate("JSON.stringify(localStorage)")])


def test_shared_link_opens_its_route_after_sign_in(page, service, token, invoices_task):
    page.goto(f"{service.url}#task=invoices&item=skipped")
    submit_token(page, f" {service.url}#token={token}")
    expect(page.get_by_role("dialog")).to_contain_text("Skipped because: Paid by hand")


@pytest.mark.parametrize(
    ("text", "expected_error"), [("atmem_wrong", "not valid"), ("två ord €", "not a token")]
)
def test_invalid_token_shows_an_error(page, service, token, text, expected_error):
    page.goto(service.url)
    submit_token(page, text)
    expect(page.get_by_role("alert")).to_contain_text(expected_error)
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    submit_token(page, token)
    expect(get_heading(page)).to_have_text("Tasks")


def test_revoked_token_clears_the_page(page, open_page, memory, invoices_task):
    open_page(task="invoices")
    page.get_by_text("Pay the invoices").select_text()
    memory.revoke_token("on-call")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    expect(page.locator("body")).not_to_contain_text("Pay the invoices")


def test_tabs_sign_in_and_out_together(page, open_page, invoices_task):
    open_page(task="invoices")
    expect(get_heading(page)).to_have_text("invoices")
    other_page = page.context.new_page()
    other_page.goto(page.url)
    expect(get_heading(other_page)).to_have_text("invoices")
    other_page.get_by_role("button", name="Sign out").click()
    expect(get_heading(page)).to_have_text("Sign in")
    other_page.reload()
    expect(get_heading(other_page)).to_have_text("Sign in")


def test_link_for_another_namespace_does_not_open_a_task_with_the_same_name(
    page, open_page, invoices_task
):
    open_page(ns="elsewhere", task="invoices")
    expect(page.get_by_role("main")).to_contain_text("Sign in with a token for elsewhere")
    page.get_by_role("link", name="the tasks in").click()
    expect(page.get_by_role("link", name="invoices")).to_be_visible()


def test_a_read_only_token_sees_no_actions(
    page, open_page, service, memory, invoices_task, get_row
):
    open_page(service.create_token(memory.namespace, "audit", read_only=True), task="invoices")
    expect(page.get_by_role("banner")).to_contain_text("Read-only")
    get_row("doubted").get_by_role("link").click()
    expect(page.get_by_role("dialog")).to_contain_text("It may already be done")
    assert page.locator("main button").all_inner_texts() == [
        "Download CSV",
        "Download log",
        "Close",
    ]


def test_elements_inserted_by_a_password_manager_are_ignored(page, service, token):
    page.goto(service.url)
    page.locator("input").evaluate("(input) => input.before(document.createElement('span'))")
    submit_token(page, "two words")
    expect(page.get_by_role("alert")).to_contain_text("not a token")
    submit_token(page, token)
    expect(get_heading(page)).to_have_text("Tasks")
