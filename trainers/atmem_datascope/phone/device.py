"""The phone's state (app data and a page stack) and AndroidWorld's actions on that state."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from atmem_datascope.phone.apps import APPS
from atmem_datascope.phone.pages import (
    TOAST_BOUNDS,
    ConfirmationDialog,
    DetailPage,
    FormPage,
    ListPage,
    Page,
    PickerPage,
    build_launcher_widgets,
)
from atmem_datascope.phone.rows import ListRow, RowCache
from atmem_datascope.phone.schema import Catalog, FieldValues, PhoneData, Table
from atmem_datascope.phone.widgets import (
    HEIGHT,
    NAVIGATION_BAR_TOP,
    WIDTH,
    TapCommand,
    Tree,
    Widget,
)

if TYPE_CHECKING:
    from atmem_sdk.agent import Action

ANSWER_TABLE_PATH = "Answer"
"""The table that stores the latest `answer` action, as one record with the field Text."""
EXPORT_DIRECTORY = "Download"
"""The directory of the Files app into which lists are exported."""
MAX_FIELD_LENGTH, MAX_INPUT_LINES = 300, 200

PageT = TypeVar("PageT", bound=Page)


class NoOpActionError(Exception):
    """An action had no effect. The message is returned to the agent, so it is part of prompts."""


class Phone:
    """A simulated phone.

    Tables and records are replaced and never mutated, so clones can share them.

    Args:
        data: The initial records of each table.
        catalog: The installed apps.

    Attributes:
        tree: The current screen.
        data: The current records. They are for verifiers and must not be shown to agents.
    """

    def __init__(self, data: PhoneData | None = None, catalog: Catalog = APPS) -> None:
        self.catalog = catalog
        self.data: PhoneData = {
            table_path: {} for table_path in (*catalog.tables, ANSWER_TABLE_PATH)
        } | (data or {})
        self.listed_record_ids: set[int] = set()
        """The records whose list row has been displayed."""
        self.opened_record_ids: set[int] = set()
        """The records whose detail page has been displayed."""
        self._last_record_id = max(
            (record_id for records in self.data.values() for record_id in records), default=0
        )
        self._page_stack: list[Page] = []
        self._focused_field: str | None = None
        self._toast = ""
        self._row_cache = RowCache(catalog)
        self._home_tree = Tree("Home", "#202124", tuple(build_launcher_widgets(catalog)))
        self.tree = self._home_tree

    def clone(self) -> Phone:
        """Return an independent copy of the phone."""
        clone = copy.copy(self)
        clone.data, clone._page_stack = dict(self.data), list(self._page_stack)
        clone.listed_record_ids = set(self.listed_record_ids)
        clone.opened_record_ids = set(self.opened_record_ids)
        return clone

    def act(self, action: Action) -> str | None:
        """Perform `action`. Return None, or the reason why it had no effect."""
        self._toast, message = "", None
        try:
            self._dispatch_action(action)
        except NoOpActionError as error:
            message = str(error)
        self._rebuild_tree()
        return message

    def _dispatch_action(self, action: Action) -> None:
        match action.action_type:
            case "click" | "long_press":
                self._dispatch_tap(self._resolve_tap(action))
            case "double_tap":
                self._perform_double_tap(action)
            case "input_text":
                self._type_text(action)
            case "scroll" | "swipe":
                self._scroll_list(action)
            case "navigate_back":
                self._dispatch_tap(("back", ""))
            case "navigate_home":
                self._dispatch_tap(("leave", ""))
            case "open_app":
                self._dispatch_tap(("open", action.app_name or ""))
            case "answer":
                text = " ".join((action.text or "").split())[:MAX_FIELD_LENGTH]
                self.data[ANSWER_TABLE_PATH] = {0: {"Text": text}}
                self._toast = f"Answered: {text}"
            case "keyboard_enter":
                self._focus_next_field()
            case "wait":
                pass
            case unknown_type:
                raise NoOpActionError(f"The phone has no action {unknown_type!r}.")

    def _resolve_tap(self, action: Action) -> TapCommand:
        widgets, widget = self.tree.widgets, None
        if action.index is not None:
            if not 0 <= action.index < len(widgets):
                raise NoOpActionError(
                    f"There is no element {action.index}. Use an index from 0 to "
                    f"{len(widgets) - 1}."
                )
            widget = widgets[action.index]
        elif action.x is None or action.y is None:
            raise NoOpActionError(f"{action.action_type} needs an index, or both x and y.")
        elif not (0 <= action.x < WIDTH and 0 <= action.y < HEIGHT):
            raise NoOpActionError(
                f"({action.x}, {action.y}) is off the screen, which is {WIDTH} by {HEIGHT}."
            )
        elif action.y >= NAVIGATION_BAR_TOP and action.x < WIDTH * 2 // 3:
            return ("back" if action.x < WIDTH // 3 else "leave", "")
        else:
            widget = self.tree.find_widget_at(action.x, action.y)
        if widget is None or widget.tap is None:
            raise NoOpActionError("Nothing there responds to a tap.")
        return widget.tap

    def _dispatch_tap(self, tap: TapCommand) -> None:
        self._focused_field = None
        tag, argument = tap
        _TAP_HANDLERS[tag](self, argument)

    def _perform_double_tap(self, action: Action) -> None:
        """Tap the target once, or twice if it is a switch."""
        tap = self._resolve_tap(action)
        self._dispatch_tap(tap)
        if tap[0] == "flip":
            self._dispatch_tap(tap)

    def _type_text(self, action: Action) -> None:
        """Focus the target if `action` has one, append the text, and press Enter."""
        if action.index is not None or action.x is not None or action.y is not None:
            tap = self._resolve_tap(action)
            if tap[0] != "focus":
                raise NoOpActionError(
                    "That element takes no text. Only a field or a search box does."
                )
            self._dispatch_tap(tap)
        if self._focused_field is None:
            raise NoOpActionError("No field has the focus. Give the index or the position of one.")
        if not action.text and not action.clear_text:
            raise NoOpActionError("input_text needs a text.")
        page, lines = self._page_stack[-1], (action.text or "").splitlines()
        if isinstance(page, FormPage):
            value = self._compute_field_value(page.values[self._focused_field], lines, action)
            self._page_stack[-1] = replace(page, values={**page.values, self._focused_field: value})
            self._focus_next_field()
        elif isinstance(page, ListPage) and self._focused_field:
            self._submit_lines(
                page,
                [
                    self._compute_field_value("", [line], action).strip()
                    for line in lines
                    if line.strip()
                ],
            )
        elif isinstance(page, ListPage | PickerPage):
            self._page_stack[-1] = replace(
                page, query=self._compute_field_value(page.query, lines, action), offset=0
            )

    @staticmethod
    def _compute_field_value(current_value: str, lines: list[str], action: Action) -> str:
        value = ("" if action.clear_text else current_value) + " ".join(lines)
        if len(value) > MAX_FIELD_LENGTH or len(lines) > MAX_INPUT_LINES:
            raise NoOpActionError(
                f"That is too long. A field or a line holds {MAX_FIELD_LENGTH} characters."
            )
        return value

    def _submit_lines(self, page: ListPage, lines: list[str]) -> None:
        if not 0 < len(lines) <= MAX_INPUT_LINES:
            raise NoOpActionError(f"Type from 1 to {MAX_INPUT_LINES} lines at once.")
        table = page.table
        defaults = {**table.default_values, **dict(zip(table.levels, page.path, strict=True))}
        self._store_records(
            table,
            {self._allocate_record_id(): {**defaults, table.title_field: line} for line in lines},
        )

    def _focus_next_field(self) -> None:
        if (
            self._page_stack
            and isinstance(form := self._page_stack[-1], FormPage)
            and self._focused_field is not None
        ):
            table = form.table
            following_fields = table.editable_fields[
                table.editable_fields.index(self._focused_field) + 1 :
            ]
            self._focused_field = next(
                (
                    name
                    for name in following_fields
                    if name not in (*table.choices, *table.switches)
                ),
                None,
            )

    def _scroll_list(self, action: Action) -> None:
        """Scroll by one page, overlapping one row. `scroll` down and `swipe` up show later rows."""
        if action.direction is None:
            raise NoOpActionError(f"{action.action_type} needs a direction.")
        page = self._page_stack[-1] if self._page_stack else None
        if not isinstance(page, ListPage | PickerPage) or action.direction not in ("up", "down"):
            raise NoOpActionError("Nothing here scrolls that way.")
        rows = self._filter_rows(page)
        if (action.direction == "down") == (action.action_type == "scroll"):
            visible_row_count = sum(widget.kind == "row" for widget in self.tree.widgets)
            if page.offset + visible_row_count >= len(rows):
                raise NoOpActionError("The list is already at its end.")
            offset = page.offset + max(1, visible_row_count - 1)
        elif page.offset == 0:
            raise NoOpActionError("The list is already at its start.")
        else:
            offset = min(
                page.offset - 1, page.find_offset_ending_at(rows, page.offset, self.catalog)
            )
        self._page_stack[-1] = replace(page, offset=offset)

    def _open_app(self, name: str) -> None:
        app = next(
            (app for app in self.catalog if app.name.casefold() == name.strip().casefold()), None
        )
        if app is None:
            raise NoOpActionError(
                f"No app is called {name[:60]!r}. The apps are: {', '.join(self.catalog.apps)}."
            )
        self._select_tab(app.tables[0].table_path)

    def _select_tab(self, table_path: str) -> None:
        self._page_stack = [ListPage(table=self.catalog[table_path])]

    def _navigate_home(self, _: str) -> None:
        self._page_stack = []

    def _navigate_back(self, _: str) -> None:
        if not self._page_stack:
            raise NoOpActionError("This is the home screen. There is nothing to go back to.")
        self._page_stack.pop()

    def _focus_field(self, field: str) -> None:
        self._focused_field = field

    def _clear_search(self, _: str) -> None:
        self._page_stack[-1] = replace(self._page_stack[-1], query="", offset=0)

    def _open_group(self, name: str) -> None:
        page = self._get_current_page(ListPage)
        self._page_stack.append(ListPage(table=page.table, path=(*page.path, name)))

    def _open_record(self, record_id: int) -> None:
        self._page_stack.append(DetailPage(self._get_current_page(ListPage).table, record_id))

    def _open_create_form(self, _: str) -> None:
        page = self._get_current_page(ListPage)
        defaults = {
            **page.table.default_values,
            **dict(zip(page.table.levels, page.path, strict=False)),
        }
        self._page_stack.append(FormPage(page.table, None, defaults, defaults))

    def _open_edit_form(self, _: str) -> None:
        page = self._get_current_page(DetailPage)
        values = self.data[page.table.table_path][page.record_id]
        self._page_stack.append(FormPage(page.table, page.record_id, values, values))

    def _toggle_switch(self, field: str) -> None:
        self._set_form_value(
            field, "off" if self._get_current_page(FormPage).values[field] == "on" else "on"
        )

    def _open_picker(self, field: str) -> None:
        self._page_stack.append(
            PickerPage(table=self._get_current_page(FormPage).table, field=field)
        )

    def _select_option(self, option: str) -> None:
        field = self._get_current_page(PickerPage).field
        self._page_stack.pop()
        self._set_form_value(field, option)

    def _set_form_value(self, field: str, value: str) -> None:
        form = self._get_current_page(FormPage)
        self._page_stack[-1] = replace(form, values={**form.values, field: value})

    def _save_form(self, _: str) -> None:
        form = self._get_current_page(FormPage)
        if validation_error := form.find_validation_error():
            self._toast = validation_error
            raise NoOpActionError(f"Not saved. {validation_error}")
        record_id = self._allocate_record_id() if form.record_id is None else form.record_id
        self._store_records(
            form.table, {record_id: {name: value.strip() for name, value in form.values.items()}}
        )

    def _open_delete_dialog(self, _: str) -> None:
        page = self._get_current_page(DetailPage)
        subject = page.table.format_record(self.data[page.table.table_path][page.record_id])
        self._page_stack.append(
            ConfirmationDialog(page.table, "Delete", subject, ("remove", page.record_id))
        )

    def _delete_record(self, record_id: int) -> None:
        table = self._get_current_page(ConfirmationDialog).table
        records = dict(self.data[table.table_path])
        self._toast = f"Deleted: {table.format_record(records.pop(record_id))}"
        self.data[table.table_path] = records
        del self._page_stack[-2:]

    def _open_export_dialog(self, _: str) -> None:
        page = self._get_current_page(ListPage)
        name = f"{page.path[-1]}.{page.table.exports}"
        self._page_stack.append(
            ConfirmationDialog(page.table, "Export", f"{EXPORT_DIRECTORY}/{name}", ("write", name))
        )

    def _export_list(self, filename: str) -> None:
        """Write one line per row of the current list to `filename`, replacing any existing file."""
        self._page_stack.pop()
        page = self._get_current_page(ListPage)
        file_fields = {"Folder": EXPORT_DIRECTORY, "File": filename}
        other_lines = {
            record_id: line
            for record_id, line in self.data["Files"].items()
            if not file_fields.items() <= line.items()
        }
        rows = self._row_cache.get_rows(self.data, page.table, page.path)
        lines = {self._allocate_record_id(): {**file_fields, "Text": row.text} for row in rows}
        self.data["Files"] = other_lines | lines
        self._toast = f"Exported: {EXPORT_DIRECTORY}/{filename}"

    def _store_records(self, table: Table, records: dict[int, FieldValues]) -> None:
        """Store `records`, and display the list that contains the last one, scrolled to it."""
        self.data[table.table_path] = self.data[table.table_path] | records
        record_id, values = next(reversed(records.items()))
        path = table.get_group_path(values)
        page = ListPage(table=table, path=path)
        rows = self._filter_rows(page)
        row_index = [row.tap for row in rows].index(("show", record_id))
        self._page_stack = [ListPage(table=table, path=path[:depth]) for depth in range(len(path))]
        self._page_stack.append(
            replace(page, offset=page.find_offset_ending_at(rows, row_index, self.catalog))
        )
        self._toast = f"Saved: {table.format_record(values)}"

    def _allocate_record_id(self) -> int:
        self._last_record_id += 1
        return self._last_record_id

    def _get_current_page(self, page_type: type[PageT]) -> PageT:
        page = self._page_stack[-1]
        assert isinstance(page, page_type)
        return page

    def _filter_rows(self, page: ListPage | PickerPage) -> list[ListRow]:
        if isinstance(page, ListPage):
            rows = self._row_cache.get_rows(self.data, page.table, page.path)
        else:
            rows = self._row_cache.get_option_rows(self.data, page.table.choices[page.field])
        query = page.query.strip().casefold()
        return [row for row in rows if query in row.search_text] if query else rows

    def _rebuild_tree(self) -> None:
        if not self._page_stack:
            app = self._home_tree.app
            color = self._home_tree.color
            widgets = list(self._home_tree.widgets)
        else:
            app = self._page_stack[-1].table.app_name
            color, widgets = self.catalog.apps[app].color, self._build_page_widgets(-1)
        if self._toast:
            widgets.append(Widget("toast", TOAST_BOUNDS, self._toast))
        background_widgets = (
            self._build_page_widgets(-2)
            if self._page_stack and isinstance(self._page_stack[-1], ConfirmationDialog)
            else ()
        )
        self.tree = Tree(app, color, tuple(widgets), tuple(background_widgets))

    def _build_page_widgets(self, stack_index: int) -> list[Widget]:
        page = self._page_stack[stack_index]
        if isinstance(page, FormPage):
            return page.build_widgets(self._focused_field)
        if isinstance(page, ConfirmationDialog):
            return page.build_widgets()
        if isinstance(page, DetailPage):
            self.opened_record_ids.add(page.record_id)
            return page.build_widgets(self.data)
        rows = self._filter_rows(page)
        if page.offset and page.offset >= len(rows):
            page = self._page_stack[stack_index] = replace(page, offset=0)
        widgets = page.build_widgets(rows, self.catalog)
        self.listed_record_ids.update(
            [int(tap[1]) for widget in widgets if (tap := widget.tap) and tap[0] == "show"]
        )
        return widgets


# The tags are stored in replays and read by phone.js, so they must not change.
_TAP_HANDLERS: dict[str, Callable[[Phone, Any], None]] = {
    "open": Phone._open_app,
    "tab": Phone._select_tab,
    "leave": Phone._navigate_home,
    "back": Phone._navigate_back,
    "focus": Phone._focus_field,
    "clear": Phone._clear_search,
    "enter": Phone._open_group,
    "show": Phone._open_record,
    "new": Phone._open_create_form,
    "edit": Phone._open_edit_form,
    "flip": Phone._toggle_switch,
    "choose": Phone._open_picker,
    "pick": Phone._select_option,
    "save": Phone._save_form,
    "delete": Phone._open_delete_dialog,
    "remove": Phone._delete_record,
    "export": Phone._open_export_dialog,
    "write": Phone._export_list,
}
