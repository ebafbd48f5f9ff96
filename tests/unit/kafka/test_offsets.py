from hypothesis import given
from hypothesis import strategies as st

from reach.kafka.offsets import PartitionProgress


@given(st.permutations(range(10, 22)))
def test_the_safe_offset_never_passes_an_unfinished_record(order):
    progress = PartitionProgress()
    for offset in sorted(order):
        progress.track_offset(offset, 100)
    for count, offset in enumerate(order, 1):
        progress.finish_offset(offset)
        assert progress.safe_offset == min(order[count:], default=22)
    assert progress.unfinished_bytes == 0
