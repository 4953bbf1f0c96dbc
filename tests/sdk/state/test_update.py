import enum
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from atmem_sdk import Refused
from atmem_sdk.state import Add, Entry, Update, values
from atmem_sdk.state.update import decode_entry, prepare_entry


class Word(enum.StrEnum):
    YES = "yes"


CELLS = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.decimals())
    | st.sampled_from([Word.YES, b"bytes", (1,), {1}, "\ud800"]),
    lambda cell: st.lists(cell) | st.dictionaries(st.sampled_from(["a", 1, Word.YES]), cell),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(["id", "id", "id", "", "x" * 513, 7, Word.YES]), CELLS)
@example("id", 1 - 10**4_300)
@example("id", [Decimal("12.50"), Decimal("1E+400"), Decimal(5), 1e22, -0.0])
def test_bulk_and_single_adds_are_validated_identically(id, cell):
    item, others = Add(id, {"cell": cell}), [Add(str(n), {}) for n in range(101)]
    try:
        [single_add] = prepare_entry(Entry(1, Update(add=[item])))[0].update.add
    except Refused:
        with pytest.raises(Refused):
            prepare_entry(Entry(1, Update(add=[item, *others])))
    else:
        prepared, encoded = prepare_entry(Entry(1, Update(add=[item, *others])))
        assert repr(prepared) == repr(decode_entry(encoded))
        assert values.encode(prepared.update.add[0]) == values.encode(single_add)
