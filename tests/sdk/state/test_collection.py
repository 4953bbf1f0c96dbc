import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_sdk.state.collection import FINISHED, OPEN, RecordCollection
from atmem_sdk.state.record import Record

BATCHES = st.lists(
    st.tuples(st.integers(0, 700), st.integers(1, 400), st.sampled_from(["remaining", "finished"])),
    max_size=6,
)


@settings(max_examples=40)
@given(BATCHES)
def test_every_version_matches_a_dict_across_pages(batches):
    versions = [(RecordCollection(), {})]
    for start, count, status in batches:
        collection, expected = versions[-1]
        changed = {str(n): Record(str(n), status=status) for n in range(start, start + count)}
        versions.append((collection.with_records(changed), expected | changed))
    for collection, expected in versions:
        records = list(expected.values())
        assert list(collection) == [collection.get(id) for id in expected] == records
        assert list(collection.iter_by_status(OPEN)) == [
            r for r in records if r.status == "remaining"
        ]
        assert list(collection.iter_by_status(FINISHED, reverse=True)) == [
            r for r in records[::-1] if r.status == "finished"
        ]
        assert pickle.loads(pickle.dumps(collection)) == collection
