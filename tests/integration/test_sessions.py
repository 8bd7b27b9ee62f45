"""Which requests share a replica. This starts no Ray process."""

import json

import pytest

from rooftop.ray.sessions import Sessions

from .test_ray import environment  # noqa: F401

QUESTION = {"role": "user", "content": "a"}
LATER = [{"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
MARKED = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]
SYSTEM = {"role": "system", "content": "s"}


def session(body, named=None):
    return Sessions().of_request(json.dumps(body).encode(), named)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({"messages": [SYSTEM, QUESTION]}, {"messages": [SYSTEM, QUESTION, *LATER]}, True),
        ({"messages": [QUESTION | {"content": MARKED}]}, {"messages": [QUESTION, *LATER]}, True),
        ({"input": "a"}, {"input": [QUESTION, *LATER]}, True),
        ({"messages": [SYSTEM, QUESTION]}, {"messages": [SYSTEM, LATER[1]]}, False),
        ({"system": "s", "messages": [QUESTION]}, {"system": "t", "messages": [QUESTION]}, False),
        ({"prompt": "a"}, {"prompt": "a"}, False),
        ({"messages": [7, {"content": [7]}], "previous_response_id": []}, [], False),
    ],
)
def test_a_conversation_is_known_by_its_opening(first, second, is_same):
    assert (session(first) == session(second)) == is_same
    assert session(first, "named") == session(second, "named")
