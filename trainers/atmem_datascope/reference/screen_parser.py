"""A parser for a screen's accessibility text."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from atmem_datascope.phone import Table

_ROW_RANGE_PATTERN = re.compile(r"Rows (\d+)-(\d+) of (\d+)")


class InputWidget(NamedTuple):
    """A text field, a picker field or a switch."""

    widget_index: int
    kind: str
    value: str
    is_edited: bool = False


class ParsedScreen:
    """The parsed widgets of one screen. `buttons` maps button and tab labels to indexes."""

    def __init__(self, text: str) -> None:
        self.title = self.toast = self.dialog = ""
        self.buttons: dict[str, int] = {}
        self.inputs: dict[str, InputWidget] = {}
        self.details: dict[str, str] = {}
        self.rows: list[tuple[int, list[str]]] = []
        self.is_at_start = self.is_at_end = True
        for index, line in enumerate(text.split("\n")):
            _, kind, content = line.split(" ", 2)
            self._parse_widget(index, kind, content)

    def _parse_widget(self, index: int, kind: str, content: str) -> None:
        label, _, value = content.partition(": ")
        match kind:
            case "title" | "toast" | "dialog":
                setattr(self, kind, content)
            case "button" | "tab":
                self.buttons[content] = index
            case "row":
                self.rows.append((index, content.split(" | ")))
            case "text" | "picture":
                self.details[label] = value
            case "switch":
                self.inputs[label] = InputWidget(
                    index, kind, value.split()[0], value.endswith("(edited)")
                )
            case "search" | "field" | "choice":
                self.inputs[label.partition(" (")[0]] = InputWidget(index, kind, value)
            case "label" if row_range := _ROW_RANGE_PATTERN.fullmatch(content):
                self.is_at_start, self.is_at_end = row_range[1] == "1", row_range[2] == row_range[3]

    @property
    def kind(self) -> Literal["home", "dialog", "form", "picker", "list", "detail"]:
        if self.dialog:
            return "dialog"
        if "Save" in self.buttons:
            return "form"
        if "Search" in self.inputs:
            return "picker" if "/Choose " in self.title else "list"
        return "detail" if self.details else "home"

    @property
    def search_text(self) -> str:
        return self.inputs["Search"].value

    def get_path(self, table: Table) -> tuple[str, ...] | None:
        """Return the title's segments after the path of `table`, or None for another table."""
        if not f"{self.title}/".startswith(f"{table.table_path}/"):
            return None
        return tuple(self.title[len(table.table_path) :].split("/")[1:])

    def parse_rows(self, table: Table) -> list[tuple[int, dict[str, str]]]:
        """Return the widget index and the field values of each row of an innermost list."""
        return [
            (index, parse_cells(table, [*(self.get_path(table) or ()), *cells]))
            for index, cells in self.rows
        ]

    def parse_detail_record(self, table: Table) -> dict[str, str] | None:
        """Return the displayed record, or None unless this is a detail page of `table`."""
        if self.kind != "detail" or self.get_path(table) is None:
            return None
        return dict.fromkeys(table.field_templates, "") | self.details


def parse_cells(table: Table, cells: Sequence[str]) -> dict[str, str]:
    """Map `cells`, a record's group path followed by its row, to the fields of `table`."""
    names = [*table.levels, *table.row]
    switches = {name: "on" if name in cells[len(names) :] else "off" for name in table.switches}
    return dict.fromkeys(names, "") | dict(zip(names, cells, strict=False)) | switches
