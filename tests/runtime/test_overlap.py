import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftop.runtime.overlap import overlap, overlaps_itself

MEMORY = torch.zeros(2048, dtype=torch.uint8)


@st.composite
def views(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=3))
    dtype = draw(st.sampled_from([torch.int16, torch.int32, torch.int64]))
    return MEMORY.view(dtype).as_strided(*zip(*axes, strict=True), draw(st.integers(0, 12)))


def bytes_of(view):
    places = torch.arange(len(MEMORY)).as_strided(view.shape, view.stride(), view.storage_offset())
    return (places[..., None] * view.itemsize + torch.arange(view.itemsize)).flatten().tolist()


@settings(max_examples=400)
@given(views(), views())
def test_overlap_is_that_of_the_bytes(first, second):
    own = bytes_of(first)
    assert overlaps_itself(first) == (len(set(own)) < len(own))
    assert overlap(first, second) == bool(set(own) & set(bytes_of(second)))
