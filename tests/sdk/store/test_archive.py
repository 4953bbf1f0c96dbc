import json
import zlib

import pytest

from atmem_sdk import Memory, Refused


@pytest.fixture
def source(scratch):
    scratch.add_many([{"n": n} for n in range(200)], id_field="n")
    scratch.finish("0", key="once")
    scratch.claim()
    return scratch


def test_restore_preserves_timestamps_keys_and_leases(memory, source):
    restored = memory.restore(source.export())
    assert list(restored.export()) == list(source.export())
    assert (restored.name, restored.state, restored.in_doubt()) == (source.name, source.state, [])
    with pytest.raises(Refused, match="was used for another update"):
        restored.finish("2", key="once")


def test_restore_adds_only_missing_entries(memory, source):
    earlier_export = list(source.export())
    restored = memory.restore(earlier_export)
    source.finish("1")
    for lines in (source.export(), source.export(), earlier_export):
        memory.restore(lines)
        assert restored.history() == source.history()


def test_restore_refuses_an_existing_task_with_another_history(memory, source):
    restored = memory.restore(source.export())
    restored.finish("5")
    source.finish("6")
    source.finish("7")
    with pytest.raises(Refused, match="differs from this log at version 4"):
        memory.restore(source.export())
    assert restored.state.version == 4


def test_restore_accepts_a_bom_and_crlf_line_endings(memory, source):
    lines = [line.replace(b"\n", b"\r\n") for line in source.export()]
    restored = memory.restore([b"\xef\xbb\xbf" + lines[0], *lines[1:], b"\r\n"])
    assert restored.history() == source.history()


def build_entry_line(key=None, **entry):
    text = json.dumps({"version": 3, "update": {}} | entry)
    return f'{{"crc":{zlib.crc32(text.encode())},"key":{json.dumps(key)},"entry":{text}}}'.encode()


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda lines: [], "not a log"),
        (lambda lines: lines[1:], "not a log"),
        (lambda lines: [b'{"atmem_log":99}'], "newer release"),
        (lambda lines: lines[:-1], "should have 3 entries and has 2"),
        (lambda lines: [*lines[:3], lines[3][:30]], "Line 4.*truncated"),
        (lambda lines: [*lines[:2], lines[3]], "Line 3.*version 3, where 2"),
        (lambda lines: [line.replace(b":199", b":198") for line in lines], "Line 2.*was changed"),
        (
            lambda lines: [*lines[:3], build_entry_line(update={"finish": ["x"]})],
            "Line 4.*no item has",
        ),
        (lambda lines: [*lines[:3], build_entry_line(at=1e300)], "Line 4.*time"),
        (lambda lines: [*lines[:3], build_entry_line(key="once")], "Line 4.*key was used"),
        (lambda lines: [*lines[:3], b'{"entry":' + b"[" * 100_000], "Line 4"),
    ],
)
def test_an_invalid_export_is_refused_atomically(source, corrupt, cause):
    with Memory(":memory:") as memory:
        with pytest.raises(Refused, match=cause):
            memory.restore(corrupt(list(source.export())))
        assert memory.tasks() == []
