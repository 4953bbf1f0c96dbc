"""Seeded generation of a recipe's instance: its goal, its data and its expected changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from math import ceil
from random import Random

from atmem_datascope.phone import Table
from atmem_datascope.phone.device import EXPORT_DIRECTORY
from atmem_datascope.phone.schema import FieldValues, PhoneData
from atmem_datascope.recipe import (
    LEVELS,
    Delete,
    DistractorSpec,
    Edit,
    Export,
    Operation,
    Recipe,
    Rows,
    compute_aggregates,
    other,
)
from atmem_datascope.record_generator import MAX_SAMPLING_ATTEMPTS, MutableRecord, RecordGenerator
from atmem_datascope.text_templates import (
    ValueGenerator,
    fill_template,
    fill_templates,
    list_variables,
)


@dataclass(frozen=True)
class ExpectedChange:
    """A required change to one record.

    For a new record, `before` is None and `after` has only the fields that are checked. For a
    deletion, `after` is None.
    """

    table_path: str
    before: FieldValues | None
    after: FieldValues | None


@dataclass(frozen=True)
class RequiredRead:
    """A record that the agent must display, in a list or on its detail page."""

    table_path: str
    record_id: int
    needs_detail_page: bool


@dataclass(frozen=True, eq=False)
class World:
    """An immutable instance of a recipe.

    Attributes:
        recipe: The recipe from which the world was built.
        level: "V1", "V2" or "V3".
        seed: The seed from which the data was sampled.
        goal: The agent's instruction.
        data: The phone's initial records.
        expected_changes: The changes that the verifier requires.
        required_reads: The clue's record, if there is one, followed by the targets' records.
        distractors: The table path and the record ID of each distractor.
    """

    recipe: Recipe
    level: str
    seed: int
    goal: str
    data: PhoneData
    expected_changes: Sequence[ExpectedChange]
    required_reads: Sequence[RequiredRead]
    distractors: Sequence[tuple[str, int]]

    @property
    def max_steps(self) -> int:
        """A step limit that allows reading every source and checking each change, with a margin."""
        recipe = self.recipe
        distractor_count, target_count = recipe.sizes[LEVELS.index(self.level)]
        reading_steps = sum(
            (distractor_count + target_count + 10)
            * (4 if recipe.needs_multiple_pages(query) else 1)
            for query in recipe.queries
        )
        steps_per_target, final_steps = (
            sum(8 + 2 * len(operation.fields) for operation in operations)
            for operations in (recipe.each, recipe.then)
        )
        return 20 + reading_steps + steps_per_target * target_count + final_steps


def build_world(recipe: Recipe, level: str, seed: int) -> World:
    """Build an instance of a recipe. Equal arguments give equal data in any process.

    Args:
        recipe: The task family or template.
        level: "V1", "V2" or "V3", which selects an entry of `recipe.sizes`.
        seed: The seed for the data.

    Returns:
        The world.

    Raises:
        ValueError: `level` is unknown, or the recipe's vocabulary or conditions cannot produce the
            required records.
    """
    if level not in LEVELS:
        raise ValueError(f"There is no level {level!r}. Use one of: {', '.join(LEVELS)}.")
    return _WorldBuilder(recipe, level, seed).generate_world()


class _WorldBuilder:
    """A builder that derives expected changes from sampled values, never by parsing records."""

    def __init__(self, recipe: Recipe, level: str, seed: int) -> None:
        self.recipe, self.level, self.seed = recipe, level, seed
        self.random = Random(f"{recipe.name}:{level}:{seed}")
        self.value_generator = ValueGenerator(self.random, recipe.words)
        self.record_generator = RecordGenerator(recipe.catalog, self.value_generator, self.random)
        self.used_keys: set[str] = set()
        self.value_cycles: dict[object, Iterator[str]] = {}
        self.expected_changes: list[ExpectedChange] = []
        self.required_reads: list[tuple[Rows, MutableRecord]] = []
        self.lookup_records: list[tuple[str, MutableRecord]] = []
        """The records that the agent must find by title, which a lookalike can imitate."""
        self.goal_values = {
            name: self._sample_and_reserve_value(name) for name in list_variables(recipe.goal)
        }
        self.known_values = self.goal_values | {
            name: self._sample_and_reserve_value(name) for name in recipe.clue_variables
        }
        self.distractor_count, self.target_count = recipe.sizes[LEVELS.index(level)]

    def generate_world(self) -> World:
        recipe = self.recipe
        if clue := recipe.clue:
            record = self._create_record_from_templates(
                clue.table_path, clue.fields, self.known_values
            )
            self.required_reads.append((clue, record))
        targets = self._create_targets(recipe.source) if recipe.source else []
        for operation in recipe.then:
            self.expected_changes += self._prepare_operation(
                operation, self.known_values | compute_aggregates(targets), None
            )
        distractor_specs = islice(cycle(recipe.misses), self.distractor_count)
        distractors = [self._create_distractor(spec) for spec in distractor_specs]
        self._add_filler_records()
        data = self.record_generator.shuffle_and_assign_ids(
            [
                self._create_record_from_templates(
                    query.table_path, query.fields, self.known_values
                )
                for query in recipe.fixed_records
            ]
        )
        record_ids = {
            id(record): record_id
            for records in data.values()
            for record_id, record in records.items()
        }
        required_reads = [
            RequiredRead(query.table_path, record_ids[id(record)], recipe.needs_detail_page(query))
            for query, record in self.required_reads
        ]
        distractor_ids = [
            (table_path, record_ids[id(record)]) for table_path, record in distractors
        ]
        goal = fill_template(recipe.goal, self.goal_values)
        return World(
            recipe,
            self.level,
            self.seed,
            goal,
            data,
            self.expected_changes,
            required_reads,
            distractor_ids,
        )

    def _create_targets(self, source: Rows) -> list[MutableRecord]:
        targets: list[MutableRecord] = []
        key = self.recipe.key_variable
        for index in range(self.target_count):
            values = self._sample_entry_values(source, source.fields, self.known_values, "target")
            if self.recipe.repeats and 0 < index == self.target_count - 1:
                values = targets[0] | {key: values[key]}
            record = self._create_record_from_templates(source.table_path, source.fields, values)
            self.required_reads.append((source, record))
            self.expected_changes += self._prepare_target_operations(source, record, values)
            targets.append(values)
        return targets

    def _create_distractor(self, spec: DistractorSpec) -> tuple[str, MutableRecord]:
        source, clue = self.recipe.source, self.recipe.clue
        if spec.kind == "lookalike":
            return self._create_lookalike()
        known_values = self.known_values | (
            {spec.variable: self._get_distractor_value(spec)} if spec.variable else {}
        )
        applies_to_source = source and (not spec.variable or spec.variable in source.variables)
        if clue and (spec.kind == "misleading" or not applies_to_source):
            known_values |= {
                name: self._get_distractor_value(other(name)) for name in self.recipe.clue_variables
            }
            return clue.table_path, self._create_record_from_templates(
                clue.table_path, {**clue.fields, **spec.fields}, known_values
            )
        if source is None:
            raise ValueError(f"The recipe {self.recipe.name} has distractors but no source.")
        if spec.kind == "echo":
            _, target = self.random.choice(self.required_reads[bool(clue) :])
            return source.table_path, self.record_generator.add_record(
                source.table_path, dict(target)
            )
        return source.table_path, self._create_source_distractor(source, spec, known_values)

    def _create_source_distractor(
        self, source: Rows, spec: DistractorSpec, known_values: FieldValues
    ) -> MutableRecord:
        """Create a distractor with every record that acting on it would need, as a target has."""
        fields, lookup_count = {**source.fields, **spec.fields}, len(self.lookup_records)
        values = self._sample_entry_values(source, fields, known_values, spec.kind)
        record = self._create_record_from_templates(source.table_path, fields, values)
        changes = self._prepare_target_operations(source, record, values)
        record |= fill_templates(spec.fields, values)
        del self.lookup_records[lookup_count:]
        for change in changes if spec.kind == "done" else ():
            self._apply_change(change)
        return record

    def _create_lookalike(self) -> tuple[str, MutableRecord]:
        if not self.lookup_records:
            raise ValueError(
                f"The recipe {self.recipe.name} finds no record that a lookalike could resemble."
            )
        table_path, original = self.random.choice(self.lookup_records)
        table = self.recipe.get_table(table_path)
        title = original[table.title_field]
        spellings = (
            self.value_generator.misspell_value(title) for _ in range(MAX_SAMPLING_ATTEMPTS)
        )
        reserved_values = self.record_generator.reserved_values
        title = next((text for text in spellings if text not in reserved_values), f"{title} 2")
        return table_path, self.record_generator.create_record(
            table_path, {name: original[name] for name in table.levels} | {table.title_field: title}
        )

    def _sample_entry_values(
        self, source: Rows, fields: FieldValues, known_values: FieldValues, kind: str
    ) -> MutableRecord:
        """Sample values with a unique key. `kind` is "target" or a distractor kind."""
        recipe, key = self.recipe, self.recipe.key_variable
        names = [
            name
            for name in list_variables(*source.fields.values(), *fields.values())
            if name not in known_values
        ]
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            sampled = {name: self._sample_variable(source, name) for name in names}
            target_values = {name: sampled[name] for name in recipe.target_variables}
            matched = source.match_record(
                fill_templates(fields, {**known_values, **sampled}), self.known_values
            )
            if (
                matched == (target_values if kind in ("target", "done") else None)
                and source.satisfies_where(sampled, known_values) == (kind != "fails")
                and sampled[key] not in self.used_keys
            ):
                self.used_keys.add(sampled[key])
                self.record_generator.reserved_values.update(sampled.values())
                return {**known_values, **sampled}
        raise ValueError(
            f"The recipe {recipe.name} cannot sample another entry like {dict(fields)}. "
            f"Give {{{key}}} more words, and check that the conditions can both hold and fail."
        )

    def _sample_variable(self, source: Rows, name: str) -> str:
        levels = [
            source.fields.get(level, "")
            for level in self.recipe.get_table(source.table_path).levels
        ]
        if name != self.recipe.key_variable and name in (
            *self.recipe.shared,
            *list_variables(*levels),
        ):
            return self._get_shared_value(name)
        if source.where and source.where[0] == name:
            return self.value_generator.sample_value(name)
        return self.value_generator.sample_unused_value(name, self.record_generator.reserved_values)

    def _prepare_target_operations(
        self, source: Rows, record: MutableRecord, values: FieldValues
    ) -> list[ExpectedChange]:
        return [
            change
            for operation in self.recipe.each
            for change in self._prepare_operation(
                operation, values, record if operation.table_path == source.table_path else None
            )
        ]

    def _prepare_operation(
        self, operation: Operation, values: FieldValues, record: MutableRecord | None
    ) -> list[ExpectedChange]:
        """Create the records that `operation` needs, and return its expected changes."""
        table_path, table = operation.table_path, self.recipe.get_table(operation.table_path)
        fields = fill_templates(operation.fields, values)
        selector = fill_templates(operation.selector, values)
        if isinstance(operation, Export):
            return self._prepare_export(table, selector)
        if not isinstance(operation, Edit | Delete):
            self.lookup_records += self.record_generator.ensure_referenced_records(table, fields)
            self.record_generator.reserved_values.add(fields[table.title_field])
            return [ExpectedChange(table_path, None, fields)]
        record = record or self.record_generator.get_or_create_record(table_path, selector)
        self.lookup_records.append((table_path, record))
        for name, value in fields.items():
            self.record_generator.ensure_field_differs(table_path, record, name, value)
        return [ExpectedChange(table_path, record, record | fields if fields else None)]

    def _prepare_export(self, table: Table, selector: FieldValues) -> list[ExpectedChange]:
        added = [
            change.after
            for change in self.expected_changes
            if change.table_path == table.table_path and change.after
        ]
        for _ in range(0 if added else 3):
            self.record_generator.create_record(table.table_path, selector)
        file_fields = {
            "Folder": EXPORT_DIRECTORY,
            "File": f"{table.get_group_path(selector)[-1]}.{table.exports}",
        }
        return [
            ExpectedChange("Files", None, file_fields | {"Text": record[table.title_field]})
            for record in (*self.record_generator.tables[table.table_path], *added)
            if selector.items() <= record.items()
        ]

    def _apply_change(self, change: ExpectedChange) -> None:
        if change.before is None:
            self.record_generator.add_record(
                change.table_path,
                {**self.recipe.get_table(change.table_path).default_values, **(change.after or {})},
            )
        elif change.after is None:
            self.record_generator.tables[change.table_path].remove(dict(change.before))
        else:
            self.record_generator.get_or_create_record(change.table_path, change.before).update(
                change.after
            )

    def _add_filler_records(self) -> None:
        """Add filler records to every table, and to some of the texts that the agent must read."""
        for query, record in self.required_reads[:3]:
            if (table := self.recipe.get_table(query.table_path)).title_field == "Text":
                self.record_generator.add_filler_record(
                    table, {name: record[name] for name in table.levels}, self._matches_task_query
                )
        for table in self.recipe.catalog.tables.values():
            for _ in range(self.random.randint(*self.recipe.filler_count_range)):
                self.record_generator.add_filler_record(table, {}, self._matches_task_query)

    def _matches_task_query(self, table_path: str, record: FieldValues) -> bool:
        queries = ((self.recipe.clue, self.goal_values), (self.recipe.source, self.known_values))
        return any(
            query
            and query.table_path == table_path
            and query.match_record(record, bindings) is not None
            for query, bindings in queries
        )

    def _create_record_from_templates(
        self, table_path: str, templates: FieldValues, values: FieldValues
    ) -> MutableRecord:
        fields = {
            name: self.value_generator.expand_template(template)
            for name, template in fill_templates(templates, values).items()
        }
        return self.record_generator.create_record(table_path, fields)

    def _sample_and_reserve_value(self, name: str) -> str:
        reserved_values = self.record_generator.reserved_values
        value = self.value_generator.sample_unused_value(name, reserved_values)
        reserved_values.add(value)
        return value

    def _get_shared_value(self, name: str) -> str:
        if name not in self.value_cycles:
            self.value_cycles[name] = cycle(
                [
                    self._sample_and_reserve_value(name)
                    for _ in range(max(2, ceil(self.target_count / 3)))
                ]
            )
        return next(self.value_cycles[name])

    def _get_distractor_value(self, spec: DistractorSpec) -> str:
        """Cycle through three wrong values of a condition, so that distractors share values too."""
        key, correct_value = (spec.kind, spec.variable), self.known_values[spec.variable]
        if key not in self.value_cycles:
            wrong_values = [
                self.value_generator.misspell_value(correct_value)
                if spec.kind == "near"
                else self.value_generator.sample_unused_value(spec.variable, {correct_value})
                for _ in range(3)
            ]
            self.record_generator.reserved_values.update(wrong_values)
            self.value_cycles[key] = cycle(wrong_values)
        return next(self.value_cycles[key])
