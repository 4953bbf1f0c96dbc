"""Stateless navigation: each function returns the next action from the current screen."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from atmem_datascope.phone import Table
from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.reference.screen_parser import InputWidget, ParsedScreen
from atmem_sdk.agent import Action


class PlannedAction(NamedTuple):
    """An action and the sentence that explains it."""

    reason: str
    action: Action


SCROLL_DOWN = PlannedAction("Scroll down for more.", Action("scroll", direction="down"))
NAVIGATE_BACK = PlannedAction("Go back.", Action("navigate_back"))


def click_element(index: int, reason: str) -> PlannedAction:
    return PlannedAction(reason, Action("click", index=index))


def type_into_field(input_widget: InputWidget, text: str, reason: str) -> PlannedAction:
    return PlannedAction(
        reason,
        Action(
            "input_text",
            index=input_widget.widget_index,
            text=text,
            clear_text=True if input_widget.value else None,
        ),
    )


def navigate_to_list(
    screen: ParsedScreen, table: Table, path: Sequence[str]
) -> PlannedAction | bool:
    """Return the next action toward the list at `path` in `table`.

    Returns:
        The action, True if the list is already displayed, or False if it does not exist.
    """
    if screen.kind == "dialog":
        return click_element(screen.buttons["Cancel"], "That is not what I want, so cancel.")
    current_path = screen.get_path(table)
    if current_path is None:
        if screen.title.partition("/")[0] == table.app_name and table.name in screen.buttons:
            return click_element(screen.buttons[table.name], f"Switch to the {table.name} tab.")
        return PlannedAction(f"Open {table.app_name}.", Action("open_app", app_name=table.app_name))
    if screen.kind != "list" or current_path != tuple(path[: len(current_path)]):
        return NAVIGATE_BACK
    if len(current_path) == len(path):
        return True
    return open_row(screen, path[len(current_path)], f"Open {path[len(current_path)]}.") or False


def open_row(screen: ParsedScreen, title: str, reason: str) -> PlannedAction | None:
    """Return the action that opens or searches for the row `title`, or None if it is absent."""
    index = next((index for index, cells in screen.rows if cells[0] == title), None)
    return search_for_title(screen, title) if index is None else click_element(index, reason)


def search_for_title(screen: ParsedScreen, title: str) -> PlannedAction | None:
    """Return the next search or scroll action, or None once all candidate rows were displayed."""
    if screen.search_text == title:
        return None if screen.is_at_end else SCROLL_DOWN
    if not screen.search_text and screen.is_at_start and screen.is_at_end:
        return None
    return type_into_field(screen.inputs["Search"], title, f"Search for {title}.")


def find_rows(
    screen: ParsedScreen,
    table: Table,
    fields: FieldValues,
    is_match: Callable[[FieldValues], bool],
    *,
    min_count: int = 1,
) -> PlannedAction | list[tuple[int, dict[str, str]]]:
    """Search `table` for the rows that satisfy `is_match`, using the title in `fields`.

    Returns:
        The next action, or the matching rows with their widget indexes once `min_count` of them are
        displayed or the list is exhausted.
    """
    navigation = navigate_to_list(screen, table, table.get_group_path(fields))
    if navigation is not True:
        return navigation or []
    rows = [(index, record) for index, record in screen.parse_rows(table) if is_match(record)]
    return (
        rows
        if len(rows) >= min_count
        else search_for_title(screen, fields[table.title_field]) or rows
    )
