import stat
import traceback
import zlib

import pytest
import sqlalchemy as sa

from atmem_sdk import Memory, Refused, StoreError
from atmem_sdk.store import tables


def test_memory_shares_an_existing_database_and_engine(db, engine, execute_sql):
    execute_sql("CREATE TABLE tasks (name TEXT)")
    execute_sql("CREATE TABLE alembic_version (version_num TEXT)")
    execute_sql("INSERT INTO alembic_version VALUES ('theirs')")
    with Memory(engine) as memory:
        task = memory.task("t")
        task.add({}, id="a")
        task.fork("f").finish("a")
        memory.delete("t")
    assert execute_sql("SELECT * FROM alembic_version") == [("theirs",)]
    with Memory(db) as memory:
        assert [(info.name, info.version) for info in memory.tasks()] == [("f", 2)]
    with engine.connect() as connection:
        connection.execute(sa.text("INSERT INTO tasks VALUES ('rolled back')"))
    assert execute_sql("SELECT * FROM tasks") == []


def test_new_files_are_private(tmp_path):
    with Memory(tmp_path / "a?b%20.db") as memory:
        memory.task("t", goal="g")
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {f"a?b%20.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}


def test_a_non_database_file_is_not_modified(tmp_path):
    path = tmp_path / "invoices.csv"
    path.write_text("number,amount\n" * 100)
    with pytest.raises(StoreError, match="invoices.csv: file is not a database"):
        Memory(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("number,amount\n" * 100, [path])


@pytest.mark.parametrize(
    ("location", "options", "cause"),
    [
        ("no/such/directory.db", {}, "No such file or directory"),
        ("missing.db", {"create": False}, "no database at"),
        (".", {}, "unable to open"),
        ("", {}, "path is empty"),
        ("mysql://127.0.0.1/db", {}, "SQLite and Postgres, not on mysql"),
    ],
)
def test_an_invalid_location_raises_with_its_cause(tmp_path, monkeypatch, location, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match=cause):
        Memory(location, **options)
    assert list(tmp_path.iterdir()) == []


def test_create_false_refuses_a_database_without_sdk_tables(db, engine, execute_sql):
    execute_sql("CREATE TABLE theirs (name TEXT)")
    with pytest.raises(StoreError, match="not an atmem-sdk database"):
        Memory(db, create=False)
    assert sa.inspect(engine).get_table_names() == ["theirs"]


def test_a_newer_database_is_refused(db, memory, execute_sql):
    execute_sql("UPDATE atmem_alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer release"):
        Memory(db)
    assert execute_sql("SELECT * FROM atmem_alembic_version") == [("9999",)]


@pytest.mark.parametrize(
    "location",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgres://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:hunter2@127.0.0.1:bad/db",
        "postgresql://me:x@127.0.0.1:{port}/hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
        "postgresql:/me:hunter2@127.0.0.1/db",
        "postgresql//me:hunter2@127.0.0.1/db",
        "me:hunter2@127.0.0.1/db",
    ],
)
def test_an_unreachable_server_is_named_without_its_password(location, free_port):
    with pytest.raises(
        StoreError, match="127.0.0.1.*refused|Cannot read the database URL"
    ) as error:
        Memory(location.format(port=free_port))
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("name", ["", "nul\0", "x" * 513, 7])
def test_a_bad_name_is_refused(memory, name):
    with pytest.raises(Refused, match="printable characters"):
        memory.task(name)


def test_deleting_leaves_no_rows(memory, snapshotted_task, execute_sql):
    assert len(execute_sql("SELECT task FROM atmem_snapshots")) == 1
    memory.delete("busy")
    assert not any(execute_sql(f"SELECT * FROM {table}") for table in tables.metadata.tables)


def test_a_log_that_ends_before_its_snapshot_is_damaged(db, snapshotted_task, execute_sql):
    [(version,)] = execute_sql("SELECT version FROM atmem_snapshots")
    execute_sql("DELETE FROM atmem_log WHERE version >= :version", version=version)
    with Memory(db) as memory, pytest.raises(StoreError, match=f"version {version} .*missing"):
        memory.task("busy")


def test_a_damaged_snapshot_is_rebuilt_from_the_log(db, snapshotted_task, execute_sql):
    [(stored,)] = execute_sql("SELECT state FROM atmem_snapshots")
    execute_sql("UPDATE atmem_snapshots SET state = :s", s=stored[:-1] + bytes([stored[-1] ^ 1]))
    with Memory(db) as memory:
        assert memory.task("busy").state == snapshotted_task.state


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (b"\1junk{}", "damaged"),
        (None, "missing"),
        (b"\2" + zlib.crc32(b"{}").to_bytes(4) + b"{}", "damaged"),
        (b"\3" + zlib.crc32(b"{}").to_bytes(4) + b"{}", "newer"),
    ],
)
def test_an_unreadable_entry_names_its_task_and_version(
    db, snapshotted_task, execute_sql, entry, cause
):
    if entry:
        execute_sql("UPDATE atmem_log SET entry = :entry WHERE version = 240", entry=entry)
    else:
        execute_sql("DELETE FROM atmem_log WHERE version = 240")
    with (
        Memory(db) as memory,
        pytest.raises(StoreError, match=f"version 240 of the task 'busy'.*{cause}"),
    ):
        memory.task("busy")
