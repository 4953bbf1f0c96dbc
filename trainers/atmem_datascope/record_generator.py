"""Generation of a world's records: those of the task, and unrelated filler records."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count
from random import Random

from atmem_datascope.phone import Catalog, Table
from atmem_datascope.phone.schema import FieldValues, PhoneData
from atmem_datascope.text_templates import ValueGenerator

MutableRecord = dict[str, str]
MAX_SAMPLING_ATTEMPTS = 500


class RecordGenerator:
    """A builder of a phone's tables. Generated titles avoid the task's `reserved_values`."""

    def __init__(self, catalog: Catalog, value_generator: ValueGenerator, random: Random) -> None:
        self._catalog, self._value_generator, self._random = catalog, value_generator, random
        self.tables: dict[str, list[MutableRecord]] = defaultdict(list)
        self.reserved_values: set[str] = set()

    def create_record(self, table_path: str, fields: FieldValues) -> MutableRecord:
        """Add and return a record with `fields`, sampling filler values for its other fields."""
        table = self._catalog[table_path]
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            record = self._sample_record(table, fields)
            if table.title_field in fields or record[table.title_field] not in self.reserved_values:
                break
        self.reserved_values.add(record[table.title_field])
        return self.add_record(table_path, record)

    def add_record(self, table_path: str, record: MutableRecord) -> MutableRecord:
        self.ensure_referenced_records(self._catalog[table_path], record)
        self.tables[table_path].append(record)
        return record

    def get_or_create_record(self, table_path: str, fields: FieldValues) -> MutableRecord:
        """Return the first record that has `fields`, creating one if there is none."""
        matches = (record for record in self.tables[table_path] if fields.items() <= record.items())
        return next(matches, None) or self.create_record(table_path, fields)

    def ensure_referenced_records(
        self, table: Table, fields: FieldValues
    ) -> list[tuple[str, MutableRecord]]:
        """Get or create the records that `fields` refers to, such as a playlist entry's song."""
        return [
            (
                referenced_path,
                self.get_or_create_record(
                    referenced_path, {self._catalog[referenced_path].title_field: fields[name]}
                ),
            )
            for name, referenced_path in table.choices.items()
            if isinstance(referenced_path, str) and name in fields
        ]

    def ensure_field_differs(
        self, table_path: str, record: MutableRecord, field_name: str, value: str
    ) -> None:
        """Resample `record[field_name]` until it differs from `value`, or raise `ValueError`."""
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            if record[field_name] != value:
                return
            record[field_name] = self._value_generator.expand_template(
                self._catalog[table_path].field_templates[field_name]
            )
        raise ValueError(
            f"{field_name} in {table_path} is always {value!r}, so no task can set it to that."
        )

    def add_filler_record(
        self, table: Table, fields: FieldValues, matches_task: Callable[[str, FieldValues], bool]
    ) -> None:
        """Sample one record and add it, unless it satisfies `matches_task` or reuses a title."""
        references = {
            name: self._random.choice(self.tables[referenced_path])[
                self._catalog[referenced_path].title_field
            ]
            for name, referenced_path in table.choices.items()
            if isinstance(referenced_path, str) and self.tables[referenced_path]
        }
        record = self._sample_record(table, {**references, **fields})
        path, title = table.get_group_path(record), record[table.title_field]
        is_duplicate = any(
            existing[table.title_field] == title and table.get_group_path(existing) == path
            for existing in self.tables[table.table_path]
        )
        if not (
            title in self.reserved_values or is_duplicate or matches_task(table.table_path, record)
        ):
            self.add_record(table.table_path, record)

    def shuffle_and_assign_ids(self, leading_records: list[MutableRecord]) -> PhoneData:
        """Shuffle each table so that IDs do not reveal targets. `leading_records` go first."""
        leading_identities = set(map(id, leading_records))
        for records in self.tables.values():
            self._random.shuffle(records)
            records.sort(key=lambda record: id(record) not in leading_identities)
        ids = count(1)
        return {
            table_path: {next(ids): record for record in records}
            for table_path, records in self.tables.items()
        }

    def _sample_record(self, table: Table, fields: FieldValues) -> MutableRecord:
        return {
            name: fields[name]
            if name in fields
            else self._value_generator.expand_template(template)
            for name, template in table.field_templates.items()
        }
