"""App declarations: the tables of records from which lists, pages and forms are generated."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

FieldValues = Mapping[str, str]
PhoneData = dict[str, dict[int, FieldValues]]
"""The records of all apps, by table path and then by record ID."""

MAX_FIELDS = 8
_DATE_FORMAT = ("YYYY-MM-DD", re.compile(r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"))
FIELD_FORMATS = {
    "Date": _DATE_FORMAT,
    "Due": _DATE_FORMAT,
    "Time": ("HH:MM", re.compile(r"([01]\d|2[0-3]):[0-5]\d")),
    "Amount": ("0.00", re.compile(r"\d+\.\d\d")),
}
"""The input hint and the validation pattern of the fields that have these names."""


@dataclass(frozen=True, eq=False)
class Table:
    """A record type. Each field maps to a template for filler records, such as "{person}".

    Attributes:
        name: The tab label, in an app with several tables.
        noun: The name of one record, as in "New expense".
        row: The fields that a list row displays. The first is the record's title.
        levels: The fields that group records, outermost first, such as a directory and a file.
        details: The fields that only the detail page displays.
        switches: The fields whose value is "on" or "off". A row displays those that are on.
        choices: For each picker field, its options, or the path of a table whose titles they are.
        optional: The row fields that may be blank in a form. Detail fields may also be blank if
            `edits` is true.
        stamps: The fields that the app sets automatically, with their values.
        order: The fields by which a list is sorted. The default is insertion order.
        composer: The label of a text box below the innermost list, which adds one record per line.
        picture: The detail field that is rendered as a picture.
        exports: The file extension with which the innermost list is exported to the Files app.
        creates: Whether records can be created.
        edits: Whether records can be edited.

    Raises:
        ValueError: The table has no row field or too many fields, an option names an unknown field,
            or `exports` is set without `levels`.
    """

    name: str
    noun: str
    row: FieldValues
    levels: FieldValues = field(default_factory=dict)
    details: FieldValues = field(default_factory=dict)
    switches: tuple[str, ...] = ()
    choices: Mapping[str, tuple[str, ...] | str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()
    stamps: FieldValues = field(default_factory=dict)
    order: tuple[str, ...] = ()
    composer: str = ""
    picture: str = ""
    exports: str = ""
    creates: bool = True
    edits: bool = True
    table_path: str = ""
    """Set by `App`: the app's name, or "App/Table" in an app with several tables."""

    def __post_init__(self) -> None:
        if not self.row or len(self.field_templates) + 3 * bool(self.picture) > MAX_FIELDS:
            raise ValueError(
                f"The table {self.name!r} needs a row field, and a page holds at most "
                f"{MAX_FIELDS} fields. A picture counts as 4 fields."
            )
        referenced_fields = (
            *self.choices,
            *self.optional,
            *self.stamps,
            *self.order,
            *filter(None, [self.picture]),
        )
        if unknown := [name for name in referenced_fields if name not in self.field_templates]:
            raise ValueError(f"The table {self.name!r} has no field {unknown[0]!r}.")
        if self.exports and not self.levels:
            raise ValueError(f"The table {self.name!r} needs a level to name its exports after.")

    @cached_property
    def app_name(self) -> str:
        return self.table_path.partition("/")[0]

    @cached_property
    def title_field(self) -> str:
        return next(iter(self.row))

    @cached_property
    def field_templates(self) -> FieldValues:
        """The filler template of every field, in form order."""
        return {
            **self.levels,
            **self.row,
            **self.details,
            **dict.fromkeys(self.switches, "{switch}"),
        }

    @cached_property
    def editable_fields(self) -> tuple[str, ...]:
        return tuple(
            name for name in self.field_templates if name not in (*self.stamps, self.picture)
        )

    @cached_property
    def required_fields(self) -> tuple[str, ...]:
        names = (*self.levels, *self.row, *(() if self.edits else self.details))
        return tuple(name for name in names if name not in (*self.optional, *self.stamps))

    @cached_property
    def default_values(self) -> FieldValues:
        """The field values of an empty new record."""
        return {
            **dict.fromkeys(self.field_templates, ""),
            **dict.fromkeys(self.switches, "off"),
            **self.stamps,
        }

    def get_group_path(self, values: FieldValues) -> tuple[str, ...]:
        """Return the values of the `levels` fields, which locate the record's list."""
        return tuple([values[level] for level in self.levels])

    def get_row_cells(self, values: FieldValues) -> list[str]:
        """Return the texts that a list row displays for the record."""
        cells = [values[name] for name in self.row]
        cells += [name for name in self.switches if values[name] == "on"]
        while not cells[-1] and len(cells) > 1:
            cells.pop()
        return cells

    def format_record(self, values: FieldValues) -> str:
        """Format a record as one line, for a toast or a dialog."""
        return " | ".join([*self.get_group_path(values), *self.get_row_cells(values)])


class App:
    """An app with a launcher icon and one or more tables.

    Args:
        name: The app's name, without "/".
        color: The app's color, as "#rrggbb".
        *tables: The app's tables. Several tables are displayed as tabs.

    Raises:
        ValueError: There is no table, a name contains "/", or `color` is malformed.
    """

    def __init__(self, name: str, color: str, *tables: Table) -> None:
        if not tables or any("/" in label for label in (name, *(table.name for table in tables))):
            raise ValueError(f"The app {name!r} needs at least one table, and names without '/'.")
        if not re.fullmatch(r"#[0-9a-fA-F]{6}", color):
            raise ValueError(f"The app {name!r} has the color {color!r}. Write it as '#rrggbb'.")
        self.name = name
        self.color = color
        self.tables = tuple(
            replace(table, table_path=f"{name}/{table.name}" if len(tables) > 1 else name)
            for table in tables
        )


class Catalog:
    """The apps installed on a phone. Indexing by table path returns a table.

    Args:
        *apps: The apps, in launcher order.

    Raises:
        ValueError: Two apps have the same name, or there are more than `MAX_APPS`.
    """

    MAX_APPS = 28
    """The number of icons that fit in the launcher."""

    def __init__(self, *apps: App) -> None:
        self.apps = {app.name: app for app in apps}
        if len(self.apps) < len(apps) or len(apps) > self.MAX_APPS:
            raise ValueError(
                f"A phone holds at most {self.MAX_APPS} apps, each with a unique name."
            )
        self.tables = {table.table_path: table for app in apps for table in app.tables}

    def __iter__(self) -> Iterator[App]:
        return iter(self.apps.values())

    def __getitem__(self, table_path: str) -> Table:
        if table_path not in self.tables:
            raise ValueError(
                f"There is no table at {table_path!r}. The tables are: {', '.join(self.tables)}."
            )
        return self.tables[table_path]
