"""The verifier, which scores an episode by its changes to app data and never reads the memory."""

from collections.abc import Sequence

from msgspec import Struct

from atmem_datascope.phone import Phone
from atmem_datascope.phone.device import ANSWER_TABLE_PATH
from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.world import ExpectedChange, World

RecordsById = dict[int, FieldValues]


class Measures(Struct, frozen=True):
    """The three metrics, each from 0 to 1, and the counts of changes behind S_scope.

    A target with a wrong value counts as one `missed` and one `wrong`.

    Attributes:
        sr: 1 if every expected change and no other change was made, otherwise 0.
        s_prog: The fraction of the task's apps whose part of the task is complete.
        s_scope: The F1 score over changes to data.
        correct: The number of expected changes that were made.
        missed: The number of expected changes that were not made.
        wrong: The number of unexpected changes, excluding duplicates.
        duplicates: The number of surplus copies of an existing or expected record.
    """

    sr: float
    s_prog: float
    s_scope: float
    correct: int
    missed: int
    wrong: int
    duplicates: int


def compute_measures(world: World, phone: Phone) -> Measures:
    """Compare the data of `phone` with the expected changes of `world`, and return the metrics."""
    correct = missed = wrong = duplicates = 0
    is_app_complete = {
        world.recipe.get_table(required_read.table_path).app_name: True
        for required_read in world.required_reads
    }
    written_apps = {
        world.recipe.get_table(change.table_path).app_name for change in world.expected_changes
    }
    for required_read in world.required_reads:
        if (app := world.recipe.get_table(required_read.table_path).app_name) not in written_apps:
            is_app_complete[app] &= required_read.record_id in (
                phone.opened_record_ids
                if required_read.needs_detail_page
                else phone.listed_record_ids
            )
    for table_path, records in phone.data.items():
        if table_path == ANSWER_TABLE_PATH and ANSWER_TABLE_PATH not in written_apps:
            continue
        expected = [change for change in world.expected_changes if change.table_path == table_path]
        table_correct, table_wrong, table_duplicates = _count_changes(
            world.data.get(table_path, {}), records, expected
        )
        correct, missed = correct + table_correct, missed + len(expected) - table_correct
        wrong, duplicates = wrong + table_wrong, duplicates + table_duplicates
        if (app := world.recipe.get_table(table_path).app_name) in written_apps:
            is_app_complete[app] = (
                is_app_complete.get(app, True)
                and table_correct == len(expected)
                and not table_wrong + table_duplicates
            )
    error_count = missed + wrong + duplicates
    progress = sum(is_app_complete.values()) / len(is_app_complete)
    scope = 2 * correct / (2 * correct + error_count)
    return Measures(float(not error_count), progress, scope, correct, missed, wrong, duplicates)


def _count_changes(
    before: RecordsById, after: RecordsById, expected: Sequence[ExpectedChange]
) -> tuple[int, int, int]:
    """Return the numbers of correct, wrong and duplicate changes in one table."""
    removed = {
        record_id: values for record_id, values in before.items() if after.get(record_id) != values
    }
    added = {
        record_id: values for record_id, values in after.items() if before.get(record_id) != values
    }
    for record_id, values in list(removed.items()):
        if (recreated_id := _find_record_id(added, values)) is not None:
            del removed[record_id], added[recreated_id]
    correct_count = sum(_consume_expected_change(change, removed, added) for change in expected)
    unexpected_ids = [*added, *removed]
    accounted_records = {
        record_id: values for record_id, values in after.items() if record_id not in added
    }
    expected_fields = [change.after for change in expected if change.after]
    duplicate_count = sum(
        record_id not in before
        and (
            _find_record_id(accounted_records, values) is not None
            or any(_has_fields(values, fields) for fields in expected_fields)
        )
        for record_id, values in added.items()
    )
    return correct_count, len(set(unexpected_ids)) - duplicate_count, duplicate_count


def _consume_expected_change(
    change: ExpectedChange, removed: RecordsById, added: RecordsById
) -> bool:
    """Delete the records of `change` from `removed` and `added`. Return whether it was made."""
    removed_id = _find_record_id(removed, change.before) if change.before else None
    added_id = _find_record_id(added, change.after) if change.after else None
    if (
        (change.before and removed_id is None)
        or (change.after and added_id is None)
        or (not change.after and removed_id in added)
    ):
        return False
    if removed_id is not None:
        del removed[removed_id]
    if added_id is not None:
        del added[added_id]
    return True


def _find_record_id(records: RecordsById, fields: FieldValues) -> int | None:
    return next(
        (record_id for record_id, values in records.items() if _has_fields(values, fields)), None
    )


def _has_fields(values: FieldValues, fields: FieldValues) -> bool:
    return fields.items() <= values.items()
