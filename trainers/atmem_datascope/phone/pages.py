"""The immutable page types of every app, and their widget layouts."""

from collections.abc import Sequence

from msgspec import Struct

from atmem_datascope.phone.apps import TODAY
from atmem_datascope.phone.rows import ListRow
from atmem_datascope.phone.schema import FIELD_FORMATS, Catalog, FieldValues, PhoneData, Table
from atmem_datascope.phone.widgets import WIDTH, Bounds, TapCommand, Widget

APP_BAR_TOP, APP_BAR_BOTTOM = 56, 176
TABS_HEIGHT, SEARCH_HEIGHT, FIELD_HEIGHT, PICTURE_HEIGHT = 80, 96, 144, 560
ROWS_BOTTOM = 1324
TOAST_BOUNDS = (24, 1364, 696, 1444)
_BOTTOM_BAR_BOUNDS = (24, 1452, 696, 1536)
_BACK_BUTTON = Widget("button", (0, APP_BAR_TOP, 96, APP_BAR_BOTTOM), "Back", tap=("back", ""))


class ScrollablePage(Struct, frozen=True, kw_only=True):
    """A searchable list that displays as many rows as fit, starting at the index `offset`."""

    table: Table
    query: str = ""
    offset: int = 0

    def get_rows_top(self, catalog: Catalog) -> int:
        """Return the y coordinate of the first row."""
        return APP_BAR_BOTTOM + SEARCH_HEIGHT

    def find_offset_ending_at(
        self, rows: Sequence[ListRow], row_index: int, catalog: Catalog
    ) -> int:
        """Return the offset at which `rows[row_index]` is the last row that fits on screen."""
        remaining_height = ROWS_BOTTOM - self.get_rows_top(catalog) - rows[row_index].height
        while (
            row_index and (remaining_height := remaining_height - rows[row_index - 1].height) >= 0
        ):
            row_index -= 1
        return row_index

    def _build_list_widgets(self, rows: Sequence[ListRow], catalog: Catalog) -> list[Widget]:
        top = self.get_rows_top(catalog)
        search_top, search_bottom = top - SEARCH_HEIGHT + 12, top - 12
        widgets = [
            Widget(
                "search",
                (24, search_top, 560 if self.query else 696, search_bottom),
                "Search",
                self.query,
                ("focus", ""),
            )
        ]
        if self.query:
            widgets.append(
                Widget("button", (572, search_top, 696, search_bottom), "Clear", tap=("clear", ""))
            )
        end_index = self.offset
        for row in rows[end_index : end_index + 12]:
            if top + row.height > ROWS_BOTTOM:
                break
            widgets.append(
                Widget("row", (0, top, WIDTH, top + row.height), row.text, row.value, row.tap)
            )
            top += row.height
            end_index += 1
        range_label = f"Rows {self.offset + 1}-{end_index} of {len(rows)}" if rows else "No results"
        widgets.append(Widget("label", (24, ROWS_BOTTOM, 696, ROWS_BOTTOM + 36), range_label))
        return widgets


class ListPage(ScrollablePage, frozen=True, kw_only=True):
    """A list of the groups under `path`, or of the records if `path` names every level."""

    path: tuple[str, ...] = ()

    @property
    def is_innermost(self) -> bool:
        return len(self.path) == len(self.table.levels)

    def get_rows_top(self, catalog: Catalog) -> int:
        return APP_BAR_BOTTOM + SEARCH_HEIGHT + TABS_HEIGHT * bool(self._get_tabs(catalog))

    def build_widgets(self, rows: Sequence[ListRow], catalog: Catalog) -> list[Widget]:
        table, tabs = self.table, self._get_tabs(catalog)
        can_export = table.exports and self.is_innermost and rows
        widgets = _build_app_bar(
            "/".join([table.table_path, *self.path[:-1]]),
            *self.path[-1:],
            buttons=("Export",) if can_export else (),
        )
        for index, tab in enumerate(tabs):
            bounds = (
                WIDTH * index // len(tabs),
                APP_BAR_BOTTOM,
                WIDTH * (index + 1) // len(tabs),
                APP_BAR_BOTTOM + TABS_HEIGHT,
            )
            widgets.append(
                Widget(
                    "tab",
                    bounds,
                    tab.name,
                    "",
                    ("tab", tab.table_path),
                    "selected" if tab is table else "",
                )
            )
        widgets += self._build_list_widgets(rows, catalog)
        if table.composer and self.is_innermost and table.creates:
            widgets.append(
                Widget(
                    "field", _BOTTOM_BAR_BOUNDS, table.composer, tap=("focus", table.title_field)
                )
            )
        elif table.creates:
            widgets.append(
                Widget(
                    "button",
                    (336, *_BOTTOM_BAR_BOUNDS[1:]),
                    f"New {table.noun}",
                    "",
                    ("new", ""),
                    "primary",
                )
            )
        return widgets

    def _get_tabs(self, catalog: Catalog) -> tuple[Table, ...]:
        tables = catalog.apps[self.table.app_name].tables
        return tables if len(tables) > 1 and not self.path else ()


class PickerPage(ScrollablePage, frozen=True, kw_only=True):
    """A list of the options for one field of the underlying form."""

    field: str

    def build_widgets(self, rows: Sequence[ListRow], catalog: Catalog) -> list[Widget]:
        return _build_app_bar(
            self.table.table_path, f"Choose {self.field}"
        ) + self._build_list_widgets(rows, catalog)


class DetailPage(Struct, frozen=True):
    """A read-only page with every field of one record."""

    table: Table
    record_id: int

    def build_widgets(self, data: PhoneData) -> list[Widget]:
        table, top = self.table, APP_BAR_BOTTOM + 16
        values = data[table.table_path][self.record_id]
        widgets = _build_app_bar(
            table.table_path,
            table.noun.capitalize(),
            buttons=("Edit", "Delete") if table.edits else ("Delete",),
        )
        if table.picture:
            widgets.append(
                Widget(
                    "picture",
                    (24, top, 696, top + PICTURE_HEIGHT),
                    table.picture,
                    values[table.picture],
                )
            )
            top += PICTURE_HEIGHT + 16
        for name, value in values.items():
            if value and name != table.picture:
                widgets.append(Widget("text", _get_field_bounds(top), name, value))
                top += FIELD_HEIGHT
        return widgets


class FormPage(Struct, frozen=True):
    """An edit form, whose `values` are stored on Save. `record_id` is None for a new record."""

    table: Table
    record_id: int | None
    original_values: FieldValues
    values: FieldValues

    def build_widgets(self, focused_field: str | None) -> list[Widget]:
        table = self.table
        widgets = _build_app_bar(
            table.table_path, f"{'New' if self.record_id is None else 'Edit'} {table.noun}"
        )
        for index, name in enumerate(table.editable_fields):
            bounds = _get_field_bounds(APP_BAR_BOTTOM + 16 + index * FIELD_HEIGHT)
            value = self.values[name]
            if name in table.switches:
                is_edited = value != self.original_values[name]
                widgets.append(
                    Widget(
                        "switch", bounds, name, value, ("flip", name), "edited" if is_edited else ""
                    )
                )
            elif name in table.choices:
                widgets.append(Widget("choice", bounds, name, value, ("choose", name)))
            else:
                hint = FIELD_FORMATS[name][0] if name in FIELD_FORMATS else ""
                widgets.append(
                    Widget(
                        "field",
                        bounds,
                        name,
                        value,
                        ("focus", name),
                        "selected" if name == focused_field else "",
                        hint,
                    )
                )
        widgets.append(Widget("button", _BOTTOM_BAR_BOUNDS, "Save", "", ("save", ""), "primary"))
        return widgets

    def find_validation_error(self) -> str | None:
        """Return the message for the first missing or malformed value, or None if all are valid."""
        for name in self.table.editable_fields:
            value = self.values[name].strip()
            if not value and name in self.table.required_fields:
                return f"{name} is required."
            if value and name in FIELD_FORMATS and not FIELD_FORMATS[name][1].fullmatch(value):
                return f"{name} must be written as {FIELD_FORMATS[name][0]}."
        return None


class ConfirmationDialog(Struct, frozen=True):
    """A modal dialog over the underlying page. Its confirm button performs `confirm_tap`."""

    table: Table
    verb: str
    subject: str
    confirm_tap: TapCommand

    def build_widgets(self) -> list[Widget]:
        return [
            Widget("dialog", (60, 580, 660, 1000), f"{self.verb}?", self.subject),
            Widget("button", (260, 896, 440, 976), "Cancel", tap=("back", "")),
            Widget("button", (456, 896, 636, 976), self.verb, "", self.confirm_tap, "primary"),
        ]


Page = ListPage | PickerPage | DetailPage | FormPage | ConfirmationDialog


def build_launcher_widgets(catalog: Catalog) -> list[Widget]:
    widgets = [
        Widget("title", (24, 96, 696, 200), "Home"),
        Widget("label", (24, 200, 696, 250), f"Today is {TODAY}"),
    ]
    for index, app in enumerate(catalog):
        left, top = 180 * (index % 4), 276 + 180 * (index // 4)
        widgets.append(
            Widget(
                "icon",
                (left, top, left + 180, top + 180),
                app.name,
                tap=("open", app.name),
                color=app.color,
            )
        )
    return widgets


def _build_app_bar(
    breadcrumb: str, heading: str = "", *, buttons: tuple[str, ...] = ()
) -> list[Widget]:
    left = WIDTH - 128 * len(buttons)
    widgets = [
        _BACK_BUTTON,
        Widget(
            "title",
            (96, APP_BAR_TOP, left, APP_BAR_BOTTOM),
            heading or breadcrumb,
            breadcrumb if heading else "",
        ),
    ]
    for label in buttons:
        widgets.append(
            Widget(
                "button",
                (left, APP_BAR_TOP, left + 128, APP_BAR_BOTTOM),
                label,
                tap=(label.lower(), ""),
            )
        )
        left += 128
    return widgets


def _get_field_bounds(top: int) -> Bounds:
    return (24, top, 696, top + FIELD_HEIGHT - 16)
