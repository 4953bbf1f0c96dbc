from decimal import Decimal

import pytest
from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title=1"><b id="injected">&amp;</b></dialog>'
VALUE_DISPLAY_CASES = {
    "price": (Decimal("12.50"), "12.50"),
    "code": ("007", "007"),
    "2027": (2**53 + 1, "9007199254740993"),
    "1": (Decimal("0.1234567890123456789012"), "0.1234567890123456789012"),
    "whole": (Decimal("5"), "5"),
    "float": (1.0, "1.0"),
    "values": (-(10**30), f"-1{'0' * 30}"),
    "__proto__": ('\\"a": [1,', '\\"a": [1,'),
    "hidden": ("a\u202e01\x1b", "a⟨U+202E⟩01⟨U+001B⟩"),
    "empty": ("", '""'),
    "null": (None, "null"),
    "false": (False, "false"),
}


def test_values_are_shown_as_stored_and_in_their_order(page, open_page, memory, get_row):
    memory.task("exact").add(
        {field: stored for field, (stored, _) in VALUE_DISPLAY_CASES.items()}, id="007"
    )
    expected_texts = [text for _, text in VALUE_DISPLAY_CASES.values()]
    open_page(task="exact", item="007")
    drawer = page.get_by_role("dialog")
    expect(drawer.locator("dt")).to_have_text(list(VALUE_DISPLAY_CASES))
    expect(drawer.locator("dd")).to_have_text(expected_texts)
    expect(get_row("007").get_by_role("cell")).to_have_text(["Remaining", *expected_texts, "Skip"])
    expect(drawer.locator(".change")).to_contain_text("12.50, code: 007, 2027: 9007199254740993")


def test_nested_values_are_exact_too(page, open_page, memory, get_row):
    memory.task("exact").add({"in": {"2": [Decimal("1.10"), 2**64, {}], "1": "x"}}, id="a")
    open_page(task="exact")
    expect(get_row("a")).to_contain_text('{"2": [1.10, 18446744073709551616, {}], "1": "x"}')


def test_long_value_is_truncated_until_expanded(page, open_page, memory):
    memory.task("long").add({"quotes": '"' * 2_000_000, "text": "word " * 200 + "end"}, id="a")
    open_page(task="long", item="a")
    expect(page.get_by_role("button", name="Show all 2,000,000 characters")).to_be_visible()
    assert len(page.content()) < 20_000
    page.get_by_role("button", name="Show all 1,003 characters").click()
    expect(page.get_by_role("dialog").locator("dd").last).to_contain_text("word end")


def test_markup_is_rendered_as_text_on_every_page(page, open_page, memory):
    task = memory.task(MARKUP, goal=MARKUP, run=MARKUP, actor=MARKUP)
    task.update({"constraints": [MARKUP], "sources": [MARKUP], "environment": MARKUP})
    task.update({"skip_sources": [{"id": MARKUP, "reason": MARKUP}]})
    task.add({MARKUP: MARKUP, "list": [MARKUP]}, id=MARKUP)
    task.skip(MARKUP, MARKUP)
    for route, selector in [
        ({}, ".tasks"),
        ({"task": MARKUP}, "table.items"),
        ({"task": MARKUP, "tab": "sources"}, "table.sources"),
        ({"task": MARKUP, "tab": "timeline"}, ".steps"),
        ({"task": MARKUP, "item": MARKUP}, "dialog .steps"),
        ({"ns": MARKUP}, ".notice.warning"),
    ]:
        open_page(**route)
        expect(page.locator(selector)).to_contain_text(MARKUP)
        assert page.locator("main img, #injected").count() == 0


@pytest.mark.parametrize("name", ["..", "a/../b?c=d&token=e#f", "100% + %2e", "__proto__", "名 😀"])
def test_any_name_can_be_opened_shared_and_acted_on(page, open_page, memory, name):
    task = memory.task(name)
    task.add({"constructor": 1}, id=name)
    open_page()
    page.get_by_role("link", name=name).click()
    page.get_by_role("rowheader").get_by_role("link", name=name).click()
    page.reload()
    page.get_by_role("dialog").get_by_role("button", name=f"Skip {name}").click()
    page.get_by_label("Reason").fill(name)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".change").first).to_have_text(f"Skipped it: {name}")
    assert task.state.items[name].reason == name
