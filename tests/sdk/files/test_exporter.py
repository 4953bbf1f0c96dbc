import csv
import io
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atmem_sdk import Refused, RetryPolicy, StoreError
from atmem_sdk.files import export_csv, import_file, write_export

OUTCOME_COLUMNS = ["stage", "late", "result", "error"]


def export_rows(task, **dialect):
    data = b"".join(export_csv(task))
    assert data.startswith(b"\xef\xbb\xbf")
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), **dialect))


def test_each_item_has_its_status_and_reason(importer):
    task = importer.memory.task("t")
    task.add({"id": "007", "Status": "open", "sum": Decimal("12.50")}, id="007")
    task.add({"id": 8, "tags": ["é"], "sum": None}, id="8")
    task.update({"skip": [{"id": "007", "reason": "paid"}], "start": ["8"]})
    assert export_rows(task.new_run()) == [
        ["id", "status", "reason", "values.Status", "sum", "tags", *OUTCOME_COLUMNS],
        ["007", "skipped", "paid", "open", "12.50", "", "skipped", "false", "", ""],
        ["8", "in doubt", "", "", "", '["é"]', "in doubt", "false", "", ""],
    ]


def test_each_item_has_its_stage_late_flag_result_and_error(importer):
    task = importer.memory.task("t", retry_policy=RetryPolicy(backoff_seconds=300))
    ids = ["late", "claimed", "failed", "backoff", "approval"]
    task.add_many([{"id": id} for id in ids], id_field="id")
    task.claim(lease=1e-6)
    task.new_run().resolve("late", done=False)
    task.new_run().claim()
    task.finish("late", result={"sum": Decimal("12.50")})
    task.claim()
    task.fail("failed", "=closed")
    task.fail("backoff", "busy", retryable=True)
    task.update({"request_approval": [{"id": "approval", "tool": "pay"}]})
    assert export_rows(task.new_run())[1:] == [
        ["late", "finished", "", "finished", "true", '{"sum":12.50}', ""],
        ["claimed", "remaining", "", "claimed", "false", "", ""],
        ["failed", "failed", "", "failed", "false", "", "'=closed"],
        ["backoff", "remaining", "", "backoff", "false", "", "busy"],
        ["approval", "remaining", "", "awaiting approval", "false", "", ""],
    ]


@pytest.mark.parametrize(
    ("fields", "result_column"),
    [(["result", "item.result"], "item.item.result"), (OUTCOME_COLUMNS, "item.result")],
)
def test_a_field_named_like_an_outcome_column_keeps_its_name_and_is_imported(
    importer, fields, result_column
):
    task, values = importer.memory.task("source"), {"id": "a"} | dict.fromkeys(fields, "field")
    task.add(values, id="a")
    task.finish("a", result="paid")
    row = dict(zip(*export_rows(task), strict=True))
    assert (row["result"], row[result_column]) == ("field", "paid")
    data = b"".join(export_csv(task))
    assert importer.import_rows(data, id_field="id", ignore=["status", "reason"]) == [values]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+1", "@SUM(1)", " =1", "\t=1", "＝1", "-A1"])
def test_formulas_are_escaped_in_every_column(importer, text):
    task = importer.memory.task("t")
    task.add({text: text}, id=text)
    task.skip(text, text)
    task.add({}, id="b")
    task.finish("b", result=text)
    escaped = f"'{text}"
    header, skipped, finished = export_rows(task)
    assert (header[3], skipped[:4], finished[-2]) == (
        escaped,
        [escaped, "skipped", escaped, escaped],
        escaped,
    )


def test_no_cell_is_a_formula_where_excel_splits_at_semicolons(importer):
    task = importer.memory.task("t")
    task.add({"a": "x;=1+1;y\n=2+2;"}, id="1")
    cells = [cell for row in export_rows(task, delimiter=";") for cell in row]
    assert ("'=1+1" in cells, "'=2+2" in cells) == (True, True)


def test_a_negative_number_stays_a_number(importer):
    task = importer.memory.task("t")
    task.add({"a": -3, "b": Decimal("-12.50"), "c": "-1,5", "d": -1e-9}, id="-1")
    assert export_rows(task)[1][:7] == ["-1", "remaining", "", "-3", "-12.50", "-1,5", "-1e-9"]


def test_multi_chunk_export_has_one_bom_and_every_row(importer):
    task = importer.memory.task("t")
    task.add_many([{"id": n} for n in range(4_500)], id_field="id")
    assert [row[0] for row in export_rows(task)] == ["id", *map(str, range(4_500))]


@given(st.lists(st.text(st.sampled_from('a0é,"\n日')).map(str.strip), min_size=1, max_size=5))
def test_an_export_imports_with_the_same_values(importer, texts):
    task = importer.memory.task(f"t{len(importer.memory.tasks())}")
    rows = [{"id": f"{n:03}", "text": text} for n, text in enumerate(texts)]
    task.add_many(rows, id_field="id")
    data = b"".join(export_csv(task))
    assert importer.import_rows(data, id_field="id", ignore=["status", "reason"]) == rows


def test_importing_an_export_notes_that_statuses_are_not_restored(importer):
    task = importer.import_content("a\nx\n", task="source").task
    assert "To restore statuses" in importer.import_content(b"".join(export_csv(task))).notes[0]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def yield_then_raise():
        yield b"new"
        raise StoreError("gone")

    write_export([b"old"], path := tmp_path / "out.csv")
    with pytest.raises(StoreError):
        write_export(yield_then_raise(), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    for unwritable in (tmp_path, tmp_path / "no" / "out.csv"):
        with pytest.raises(Refused, match="Cannot write"):
            write_export([b"new"], unwritable)


def test_replacing_an_export_keeps_its_permissions_and_symlinks(tmp_path):
    write_export([b"old"], path := tmp_path / "out.csv")
    path.chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(path)
    write_export([b"new"], link)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    assert link.is_symlink()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_moves_a_task_between_databases(importer, memory, encoding):
    task = importer.import_content("id,name\n007,Zoë\n8,Bob\n", id_field="id", actor="ann").task
    task.finish("007")
    path = importer.write_file(b"".join(task.export()).decode().encode(encoding), ".jsonl")
    first, second = import_file(memory, path), import_file(memory, path)
    assert (first.added, second.added, second.present) == (2, 0, 2)
    assert (first.task.state, first.task.history()) == (task.state, task.history())


def test_corrupt_log_creates_no_task(importer):
    log = list(importer.import_content("id\na\n", task="source").task.export())
    assert "should have 1 entries" in importer.import_expecting_refusal(log[0], ".jsonl")
    assert "not a log" in importer.import_expecting_refusal(log[0][:20], ".jsonl", task=None)
