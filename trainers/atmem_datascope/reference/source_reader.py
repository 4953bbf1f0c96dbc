"""Traversal of the lists and records that can match a recipe's clue or source query."""

from itertools import takewhile

from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.recipe import Rows
from atmem_datascope.reference.navigation import (
    SCROLL_DOWN,
    PlannedAction,
    click_element,
    navigate_to_list,
    open_row,
)
from atmem_datascope.reference.policy_state import PolicyState
from atmem_datascope.reference.screen_parser import ParsedScreen
from atmem_datascope.text_templates import fill_template, list_variables


class SourceReader:
    """A reader for one query. A source is a list or record path, such as "Files/Work/a.txt"."""

    def __init__(self, query: Rows, state: PolicyState, screen: ParsedScreen) -> None:
        self._query, self._state, self._screen = query, state, screen
        self._table = state.recipe.get_table(query.table_path)
        self._is_clue_query = query is state.recipe.clue
        self._known_values = state.goal_values if self._is_clue_query else state.known_values
        self._path_fields = [
            *self._table.levels,
            *([self._table.title_field] if state.recipe.needs_detail_page(query) else []),
        ]

    def get_root_source(self) -> str:
        """Return the longest source path that the goal and the clue determine."""
        names = [
            fill_template(self._query.fields.get(field_name, "{any}"), self._known_values)
            for field_name in self._path_fields
        ]
        return "/".join(
            [self._query.table_path, *takewhile(lambda name: not list_variables(name), names)]
        )

    def read_source(self, source: str) -> PlannedAction | None:
        """Record the visible part of `source`. Return the next action, if one is needed."""
        path = source[len(self._query.table_path) :].split("/")[1:]
        level_count = len(self._table.levels)
        record = self._screen.parse_detail_record(self._table)
        if (
            record
            and len(path) > level_count
            and [record[field_name] for field_name in self._path_fields] == path
        ):
            self._state.mark_read(source)
            self._collect_matches([record])
            return None
        navigation = navigate_to_list(self._screen, self._table, path[:level_count])
        if navigation is True and len(path) <= level_count:
            return self._scan_list(source, path)
        planned_action = (
            open_row(self._screen, path[-1], f"Open {path[-1]}.")
            if navigation is True
            else navigation
        )
        if not planned_action:
            self._state.skip_source(source, "it does not exist")
        return planned_action or None

    def _scan_list(self, source: str, path: list[str]) -> PlannedAction | None:
        screen, table = self._screen, self._table
        if screen.search_text:
            return click_element(screen.buttons["Clear"], "Clear the search to see every row.")
        if len(path) < len(table.levels):
            records = [
                dict(zip(table.levels, [*path, cells[0]], strict=False)) for _, cells in screen.rows
            ]
        else:
            records = [record for _, record in screen.parse_rows(table)]
        if len(path) < len(self._path_fields):
            names = [
                record[self._path_fields[len(path)]]
                for record in records
                if self._query.match_record(record, self._known_values) is not None
            ]
            self._state.add_sources([f"{source}/{name}" for name in names])
        elif self._collect_matches(records):
            self._state.mark_read(source)
            return None
        if screen.is_at_end:
            self._state.mark_read(source)
        return None if screen.is_at_end or self._state.should_pause_reading() else SCROLL_DOWN

    def _collect_matches(self, records: list[dict[str, str]]) -> bool:
        """Add the matching `records` to the state. Return whether the clue was found."""
        matches: list[FieldValues] = [
            values
            for record in records
            if (values := self._query.match_record(record, self._known_values)) is not None
        ]
        if not self._is_clue_query:
            self._state.add_targets(matches)
        elif matches:
            self._state.add_facts(matches[0])
        return self._is_clue_query and bool(matches)
