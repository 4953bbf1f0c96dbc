"""Recipes, which declare what a kind of task reads and changes. They contain no data.

World generation and the reference policy are both driven by the recipe.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import ClassVar, Literal

from atmem_datascope.phone import APPS, App, Catalog, Table
from atmem_datascope.phone.device import ANSWER_TABLE_PATH
from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.text_templates import Vocabulary, fill_template, list_variables, parse_template

LEVELS = ("V1", "V2", "V3")
AGGREGATE_VARIABLES = ("count", "total")
"""Variables available in `then`: the number of targets, and the sum of their {amount}."""

_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "over": lambda value, bound: Decimal(value) > Decimal(bound),
    "under": lambda value, bound: Decimal(value) < Decimal(bound),
    "after": lambda value, bound: value > bound,
    "before": lambda value, bound: value < bound,
    "is": lambda value, options: value in options.split(" or "),
    "is not": lambda value, options: value not in options.split(" or "),
    "mentions": lambda value, options: any(option in value for option in options.split(" or ")),
}


class Rows:
    """A query for the records whose fields match templates.

    A variable that the goal or the clue binds is a condition. Any other is a value to extract.

    Args:
        table_path: The app's name, or "App/Table" in an app with several tables.
        where: A further condition as (variable, comparison, operand), such as ("amount", "over",
            "{limit}") or ("category", "is", "Food or Travel").
        **fields: The template that each field must match.

    Raises:
        ValueError: The comparison in `where` is unknown.
    """

    def __init__(
        self, table_path: str, /, where: tuple[str, str, str] | None = None, **fields: str
    ) -> None:
        if where and where[1] not in _COMPARISONS:
            raise ValueError(
                f"{where[1]!r} is not a comparison. Use one of: {', '.join(_COMPARISONS)}."
            )
        self.table_path, self.where, self.fields = table_path, where, fields
        self.variables = list_variables(*fields.values())

    def match_record(self, record: FieldValues, known_values: FieldValues) -> dict[str, str] | None:
        """Return the unbound variables' values if `record` matches the query, otherwise None.

        Fields that `record` lacks are not checked.
        """
        values: dict[str, str] = {}
        for name, template in self.fields.items():
            if name in record:
                if (
                    matched := parse_template(template, record[name], {**known_values, **values})
                ) is None:
                    return None
                values |= matched
        return values if self.satisfies_where(values, known_values) else None

    def satisfies_where(self, values: FieldValues, known_values: FieldValues) -> bool:
        """Return whether `where` holds. It is assumed to if `values` lacks its variable."""
        if not self.where or self.where[0] not in values:
            return True
        name, comparison, operand = self.where
        return _COMPARISONS[comparison](values[name], fill_template(operand, known_values))


class Operation:
    """A change to the table at `table_path`. `selector` finds a record, and `fields` are set."""

    verb: ClassVar[str]

    def __init__(self, table_path: str, selector: FieldValues, fields: FieldValues) -> None:
        self.table_path, self.selector, self.fields = table_path, selector, fields
        self.variables = list_variables(*selector.values(), *fields.values())


class Add(Operation):
    """An operation that creates a record with `fields` in the table at `table_path`."""

    verb = "add"

    def __init__(self, table_path: str, /, **fields: str) -> None:
        super().__init__(table_path, {}, fields)


class Edit(Operation):
    """An operation that sets `fields` on the record that matches `selector`."""

    verb = "edit"

    def __init__(self, table_path: str, selector: FieldValues, /, **fields: str) -> None:
        super().__init__(table_path, selector, fields)


class Delete(Operation):
    """An operation that deletes the record that matches `selector`."""

    verb = "delete"

    def __init__(self, table_path: str, /, **selector: str) -> None:
        super().__init__(table_path, selector, {})


class Export(Operation):
    """An operation that exports the list that `levels` identifies to the Files app."""

    verb = "export"

    def __init__(self, table_path: str, /, **levels: str) -> None:
        super().__init__(table_path, levels, {})


class Answer(Operation):
    """An operation that sends `text` to the user with the `answer` action."""

    verb = "give"

    def __init__(self, text: str) -> None:
        super().__init__(ANSWER_TABLE_PATH, {}, {"Text": text})


@dataclass(frozen=True)
class DistractorSpec:
    """The single difference between a distractor and a target."""

    kind: Literal["near", "other", "worded", "misleading", "fails", "done", "echo", "lookalike"]
    variable: str = ""
    fields: FieldValues = field(default_factory=dict)


def near(variable: str) -> DistractorSpec:
    """Return a distractor spec in which the condition `variable` is slightly misspelled."""
    return DistractorSpec("near", variable)


def other(variable: str) -> DistractorSpec:
    """Return a distractor spec in which the condition `variable` has a different value."""
    return DistractorSpec("other", variable)


def worded(**fields: str) -> DistractorSpec:
    """Return a distractor spec in which `fields` replace those templates of the source."""
    return DistractorSpec("worded", fields=fields)


def misleading(**fields: str) -> DistractorSpec:
    """Return a spec for a false clue, with the templates `fields` and different values."""
    return DistractorSpec("misleading", fields=fields)


FAILS = DistractorSpec("fails")
"""A distractor that fails the source's `where` condition."""
DONE = DistractorSpec("done")
"""A distractor that meets every condition, but whose changes are already applied."""
ECHO = DistractorSpec("echo")
"""A duplicate of a target's record, which requires no further change."""
LOOKALIKE = DistractorSpec("lookalike")
"""A record whose title is nearly identical to that of a record that the agent must find."""

_ANSWER_TABLE = Table("Answers", "answer", {"Text": ""}, table_path=ANSWER_TABLE_PATH)


@dataclass(frozen=True, eq=False)
class Recipe:
    """The declaration of a task family or a training template.

    Attributes:
        name: The NAME in `--env datascope:NAME:V1`. It also seeds the data.
        goal: The template of the agent's instruction. Its variables are sampled for each world.
        source: The query for the targets. A recipe without a source needs no memory.
        each: The operations to perform for every target.
        then: The operations to perform once, at the end.
        clue: The query for one record to look up first, whose values become conditions.
        misses: The distractor specs, which are used in round-robin order.
        sizes: The (distractor count, target count) at V1, V2 and V3.
        key: The variable that identifies a target. The default is the first one in its title.
        shared: Variables whose values recur across targets, as those in the source's levels do.
        repeats: Whether two targets differ only in their key, such as two receipts for the same
            item and price.
        fixed_records: Further records, which are placed first in their tables.
        words: The possible values of variables that words.toml does not define.
        extra_apps: Apps to install in addition to `installed`.
        installed: The installed apps. The default is the 20 built-in apps.
        filler_count_range: The minimum and maximum number of unrelated records sampled per table.

    Raises:
        ValueError: The options are inconsistent with each other or with the installed apps.
    """

    name: str
    goal: str
    source: Rows | None = None
    each: Sequence[Operation] = ()
    then: Sequence[Operation] = ()
    clue: Rows | None = None
    misses: Sequence[DistractorSpec] = ()
    sizes: Sequence[tuple[int, int]] = ((2, 3), (5, 4), (8, 6))
    key: str = ""
    shared: Sequence[str] = ()
    repeats: bool = False
    fixed_records: Sequence[Rows] = ()
    words: Vocabulary = field(default_factory=dict)
    extra_apps: Sequence[App] = ()
    installed: Catalog = APPS
    filler_count_range: tuple[int, int] = (6, 11)

    def __post_init__(self) -> None:
        if error := self._find_validation_error():
            raise ValueError(f"The recipe {self.name} {error}.")

    @property
    def needs_memory(self) -> bool:
        return self.source is not None

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(*self.installed, *self.extra_apps) if self.extra_apps else self.installed

    @cached_property
    def operations(self) -> tuple[Operation, ...]:
        return (*self.each, *self.then)

    @cached_property
    def queries(self) -> tuple[Rows, ...]:
        return tuple(query for query in (self.clue, self.source) if query)

    @cached_property
    def apps(self) -> tuple[str, ...]:
        """The names of the apps that the task reads or changes."""
        table_paths = [access.table_path for access in self._table_accesses]
        table_paths += ["Files" for operation in self.then if isinstance(operation, Export)]
        return tuple(
            sorted(
                {self.get_table(table_path).app_name for table_path in table_paths}
                - {ANSWER_TABLE_PATH}
            )
        )

    @cached_property
    def clue_variables(self) -> tuple[str, ...]:
        return tuple(
            name
            for name in (self.clue.variables if self.clue else ())
            if name not in list_variables(self.goal)
        )

    @cached_property
    def target_variables(self) -> tuple[str, ...]:
        known_variables = (*list_variables(self.goal), *self.clue_variables)
        return tuple(
            name
            for name in (self.source.variables if self.source else ())
            if name not in known_variables
        )

    @cached_property
    def key_variable(self) -> str:
        title = (
            self.source.fields.get(self.get_table(self.source.table_path).title_field, "")
            if self.source
            else ""
        )
        return self.key or next(
            (
                name
                for name in (*list_variables(title), *self.target_variables)
                if name in self.target_variables
            ),
            "",
        )

    def get_table(self, table_path: str) -> Table:
        return _ANSWER_TABLE if table_path == ANSWER_TABLE_PATH else self.catalog[table_path]

    def needs_detail_page(self, query: Rows) -> bool:
        """Return whether `query` uses a field that only the detail page displays."""
        return any(name in self.get_table(query.table_path).details for name in query.fields)

    def needs_multiple_pages(self, query: Rows) -> bool:
        """Return whether reading `query` requires opening several records or groups in turn."""
        levels = [query.fields.get(level, "") for level in self.get_table(query.table_path).levels]
        return self.needs_detail_page(query) or bool(
            set(list_variables(*levels)) & set(self.target_variables)
        )

    @property
    def _table_accesses(self) -> list[Rows | Operation]:
        return [*self.queries, *self.operations]

    def _find_validation_error(self) -> str | None:
        if not self.operations or (self.each and not self.source):
            return "needs a source for `each`, and at least one operation"
        if len(self.sizes) != len(LEVELS) or any(
            distractor_count < 0 or target_count < 1
            for distractor_count, target_count in self.sizes
        ):
            return "needs three sizes, each a number of distractors and at least one target"
        if self.source and self.key_variable not in self.target_variables:
            return "needs a variable in its source that identifies each target"
        if DONE in self.misses and any(
            isinstance(operation, Delete)
            and self.source
            and operation.table_path == self.source.table_path
            for operation in self.each
        ):
            return "deletes its targets, so none can be DONE and still be there"
        known_variables = (*list_variables(self.goal), *self.clue_variables)
        if unbound := [
            spec.variable
            for spec in self.misses
            if spec.variable and spec.variable not in known_variables
        ]:
            return f"varies {{{unbound[0]}}}, which is not a condition from its goal or its clue"
        for access in (*self._table_accesses, *self.fixed_records):
            names = [*access.fields, *(access.selector if isinstance(access, Operation) else ())]
            if unknown := [
                name
                for name in names
                if name not in self.get_table(access.table_path).field_templates
            ]:
                return f"names the field {unknown[0]!r}, which {access.table_path} does not have"
        return next(filter(None, map(self._find_operation_error, self.operations)), None)

    def _find_operation_error(self, operation: Operation) -> str | None:
        table = self.get_table(operation.table_path)
        known_variables = (
            *list_variables(self.goal),
            *self.clue_variables,
            *(self.target_variables if operation in self.each else AGGREGATE_VARIABLES),
        )
        if unknown := [name for name in operation.variables if name not in known_variables]:
            return f"uses {{{unknown[0]}}}, which its goal, clue and source do not bind"
        required_fields = {Add: table.required_fields, Export: table.levels}.get(
            type(operation), (*table.levels, table.title_field)
        )
        if missing := [
            name for name in required_fields if name not in (operation.selector or operation.fields)
        ]:
            return f"must give {missing[0]} to {operation.verb} in {operation.table_path}"
        is_supported = {Add: table.creates, Edit: table.edits, Export: bool(table.exports)}.get(
            type(operation), True
        )
        return None if is_supported else f"cannot {operation.verb} in {operation.table_path}"


def compute_aggregates(targets: Sequence[FieldValues]) -> dict[str, str]:
    """Return the value of each of `AGGREGATE_VARIABLES` for `targets`."""
    total = sum((Decimal(target.get("amount", 0)) for target in targets), Decimal(0))
    return {"count": str(len(targets)), "total": f"{total:.2f}"}
