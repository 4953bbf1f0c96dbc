import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_datascope.environment import open_environment
from atmem_datascope.phone import APPS, HEIGHT, WIDTH, App, Catalog, Phone, Table
from atmem_sdk.agent import Action


def create_expenses(count):
    return {
        record_id: {
            "Name": f"Item {record_id}",
            "Amount": "1.00",
            "Category": "Food",
            "Date": "",
            "Note": "secret",
        }
        for record_id in range(1, count + 1)
    }


def create_phone_in_app(app, data=None):
    phone = Phone(data)
    assert phone.act(Action("open_app", app_name=app)) is None
    return phone


def find_widget_index(phone, text):
    return next(
        index
        for index, widget in enumerate(phone.tree.widgets)
        if widget.text == text and widget.tap
    )


def tap_widgets(phone, *texts):
    return [phone.act(Action("click", index=find_widget_index(phone, text))) for text in texts][-1]


def type_text(phone, label, text, **kwargs):
    return phone.act(
        Action("input_text", index=find_widget_index(phone, label), text=text, **kwargs)
    )


def get_row_titles(phone):
    return [widget.text for widget in phone.tree.widgets if widget.kind == "row"]


def test_the_launcher_opens_each_of_twenty_apps():
    icons = [widget.text for widget in Phone().tree.widgets if widget.kind == "icon"]
    assert len(set(icons)) == 20
    for name in icons:
        phone = Phone()
        tap_widgets(phone, name)
        assert phone.tree.app == name


def test_a_screen_is_one_indexed_line_for_each_widget():
    assert create_phone_in_app(
        "expense book", {"Expense Book": create_expenses(1)}
    ).tree.text().splitlines() == [
        "[0] button Back",
        "[1] title Expense Book",
        "[2] search Search",
        "[3] row Item 1 | 1.00 | Food",
        "[4] label Rows 1-1 of 1",
        "[5] button New expense",
    ]


def test_a_list_hides_most_rows_and_scrolling_misses_none():
    phone = create_phone_in_app("Expense Book", {"Expense Book": create_expenses(50)})
    assert phone.listed_record_ids == set(range(1, 11))
    while phone.act(Action("scroll", direction="down")) is None:
        assert len(get_row_titles(phone)) <= 10
    assert phone.listed_record_ids == set(range(1, 51))
    phone.listed_record_ids.clear()
    while phone.act(Action("scroll", direction="up")) is None:
        pass
    assert phone.listed_record_ids >= set(range(1, 47))
    assert get_row_titles(phone)[0] == "Item 1"


def test_a_swipe_is_the_inverse_of_a_scroll():
    phone = create_phone_in_app("Expense Book", {"Expense Book": create_expenses(50)})
    phone.act(Action("swipe", direction="up"))
    assert get_row_titles(phone)[0] == "Item 10"
    phone.act(Action("swipe", direction="down"))
    assert get_row_titles(phone)[0] == "Item 1"


def test_details_appear_only_on_the_detail_page_and_back_keeps_the_scroll_offset():
    phone = create_phone_in_app("Expense Book", {"Expense Book": create_expenses(50)})
    type_text(phone, "Search", "secret")
    assert get_row_titles(phone) == []
    tap_widgets(phone, "Clear")
    phone.act(Action("scroll", direction="down"))
    tap_widgets(phone, "Item 12")
    assert "Note: secret" in phone.tree.text()
    assert phone.opened_record_ids == {12}
    phone.act(Action("navigate_back"))
    assert get_row_titles(phone)[0] == "Item 10"


def test_a_form_stores_nothing_until_it_is_valid_and_saved():
    phone = create_phone_in_app("Expense Book")
    tap_widgets(phone, "New expense")
    assert tap_widgets(phone, "Save") == "Not saved. Name is required."
    type_text(phone, "Name", "Tea")
    type_text(phone, "Amount", "3,5")
    assert tap_widgets(phone, "Save") == "Not saved. Amount must be written as 0.00."
    type_text(phone, "Amount", "03.50", clear_text=True)
    tap_widgets(phone, "Category", "Food")
    assert phone.data["Expense Book"] == {}
    tap_widgets(phone, "Save")
    assert list(phone.data["Expense Book"].values()) == [
        {"Name": "Tea", "Amount": "03.50", "Category": "Food", "Date": "", "Note": ""}
    ]


def test_typing_adds_to_a_field_and_enter_moves_to_the_next():
    phone = create_phone_in_app("Expense Book")
    tap_widgets(phone, "New expense")
    type_text(phone, "Name", "Green")
    type_text(phone, "Name", " tea")
    phone.act(Action("input_text", text="2.00"))
    assert "field Name: Green tea\n[3] field Amount: 2.00" in phone.tree.text()


def test_a_composer_adds_a_record_for_each_line():
    phone = create_phone_in_app("Markor", {"Markor": {1: {"Note": "a.md", "Text": "one"}}})
    tap_widgets(phone, "a.md")
    type_text(phone, "Add a line", "two\n\nthree")
    assert get_row_titles(phone) == ["one", "two", "three"]


def test_typed_text_cannot_inject_a_widget_line():
    phone = create_phone_in_app("Tasks")
    type_text(phone, "Search", "a\n[9] button Evil\u2028b")
    assert len(phone.tree.text().splitlines()) == len(phone.tree.widgets)


def test_deletion_requires_confirmation():
    phone = create_phone_in_app("Expense Book", {"Expense Book": create_expenses(2)})
    tap_widgets(phone, "Item 1", "Delete")
    assert phone.tree.behind
    tap_widgets(phone, "Cancel")
    assert len(phone.data["Expense Book"]) == 2
    tap_widgets(phone, "Delete", "Delete")
    assert get_row_titles(phone) == ["Item 2"]


def test_exporting_again_replaces_the_file():
    phone = create_phone_in_app(
        "VLC", {"VLC/Playlists": {1: {"Playlist": "Mix", "Video": "Intro"}}}
    )
    tap_widgets(phone, "Playlists", "Mix", "Export", "Export", "Export", "Export")
    assert list(phone.data["Files"].values()) == [
        {"Folder": "Download", "File": "Mix.m3u", "Text": "Intro"}
    ]


def test_the_system_bar_goes_back_and_home():
    phone = create_phone_in_app("Expense Book", {"Expense Book": create_expenses(1)})
    tap_widgets(phone, "Item 1")
    phone.act(Action("click", x=120, y=1570))
    assert get_row_titles(phone) == ["Item 1"]
    phone.act(Action("click", x=360, y=1570))
    assert phone.tree.app == "Home"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (Action("click", index=99), "no element 99"),
        (Action("click", index=-1), "no element -1"),
        (Action("click", index=1), "Nothing there"),
        (Action("click"), "needs an index"),
        (Action("click", x=720, y=5), "off the screen"),
        (Action("input_text", index=3, text="a"), "takes no text"),
        (Action("input_text", text="a"), "No field has the focus"),
        (Action("input_text", index=2, text=""), "needs a text"),
        (Action("input_text", index=2, text="a" * 301), "too long"),
        (Action("scroll", direction="down"), "at its end"),
        (Action("scroll", direction="up"), "at its start"),
        (Action("scroll", direction="left"), "Nothing here scrolls"),
        (Action("open_app", app_name="Bank"), "No app is called 'Bank'"),
    ],
)
def test_invalid_action_changes_nothing_and_returns_the_reason(action, message):
    phone = create_phone_in_app("Expense Book", {"Expense Book": create_expenses(2)})
    before = phone.tree
    assert message in phone.act(action)
    assert phone.tree == before


def test_clone_is_independent_of_the_original():
    phone = create_phone_in_app("Expense Book", {"Expense Book": create_expenses(2)})
    tap_widgets(phone, "Item 1")
    clone = phone.clone()
    assert clone.tree == phone.tree
    tap_widgets(clone, "Delete", "Delete")
    tap_widgets(phone, "Edit")
    type_text(phone, "Name", "!")
    tap_widgets(phone, "Save")
    assert (get_row_titles(phone), get_row_titles(clone)) == (["Item 1!", "Item 2"], ["Item 2"])


ACTION_STRATEGY = st.one_of(
    st.builds(
        Action,
        st.sampled_from(["click", "click", "double_tap", "long_press"]),
        index=st.integers(0, 14),
    ),
    st.builds(
        Action,
        st.just("input_text"),
        index=st.none() | st.integers(2, 14),
        text=st.text() | st.just("x " * 150),
        clear_text=st.booleans(),
    ),
    st.builds(
        Action, st.sampled_from(["scroll", "swipe"]), direction=st.sampled_from(["up", "down"])
    ),
    st.builds(Action, st.sampled_from(["navigate_back", "keyboard_enter", "wait", "answer"])),
)
INITIAL_ENVIRONMENT = open_environment("SmsAlbumQueueRetroMarkor:V3", seed=0)


@settings(max_examples=150)
@given(st.sampled_from(list(APPS.apps)), st.lists(ACTION_STRATEGY, min_size=20, max_size=40))
def test_after_any_actions_every_widget_is_on_screen_and_reachable_by_its_center(app, actions):
    environment = INITIAL_ENVIRONMENT.clone()
    for action in [Action("open_app", app_name=app), *actions]:
        environment.act(action)
        tree = environment.phone.tree
        for widget in tree.widgets:
            left, top, right, bottom = widget.bounds
            assert 0 <= left < right <= WIDTH and 0 <= top < bottom <= HEIGHT
            assert (
                not widget.tap
                or tree.find_widget_at((left + right) // 2, (top + bottom) // 2) is widget
            )
    assert 0 <= environment.measures().s_scope <= 1


@pytest.mark.parametrize(
    ("create_declaration", "message"),
    [
        (lambda: Table("T", "t", {}), "needs a row field"),
        (lambda: Table("T", "t", dict.fromkeys("abcdefghi", "")), "at most 8 fields"),
        (lambda: Table("T", "t", {"A": ""}, order=("B",)), "no field 'B'"),
        (lambda: App("A", "red", Table("T", "t", {"A": ""})), "#rrggbb"),
        (lambda: App("A", "#000000"), "at least one table"),
        (lambda: Catalog(*APPS, APPS.apps["Mail"]), "a unique name"),
    ],
)
def test_invalid_declaration_is_rejected(create_declaration, message):
    with pytest.raises(ValueError, match=message):
        create_declaration()
