"""A history drops whole turns, the oldest first, and no more than it must."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistage import InvalidRequest
from omnistage.orchestrator.session.history import MAX_FILES, MAX_MESSAGES, History, Item
from omnistage.stages.types.history import alternating

ROLES = st.sampled_from(["system", "user", "assistant", "tool"])


@given(st.lists(st.tuples(ROLES, st.integers(1, 900)), max_size=30))
def test_what_is_kept_fits_and_is_the_system_messages_and_the_latest_turns(messages):
    history, added = History(4000), []
    for role, size in messages:
        before, item = list(history.items), Item({"role": role, "content": "x" * size})
        try:
            history.add([item])
        except InvalidRequest:
            assert history.items == before
            continue
        added.append(item)
        assert sum(each.size for each in history.items) <= 4000
        others = [each for each in added if each.message["role"] != "system"]
        kept = [each for each in history.items if each.message["role"] != "system"]
        assert kept == others[len(others) - len(kept) :]
        assert len(history.items) - len(kept) == len(added) - len(others)
        assert kept == others or kept[0].message["role"] == "user"
        assert bool(history.take_warnings()) == (len(history.items) <= len(before))


@pytest.mark.parametrize(
    ("content", "most"), [("x", MAX_MESSAGES), ([{"type": "audio", "audio": b""}], MAX_FILES)]
)
def test_messages_and_files_are_counted_too(content, most):
    history = History(2**30)
    history.add(Item({"role": "user", "content": content}) for _ in range(most + 3))
    assert len(history.items) == most and f"limit of {most}" in history.take_warnings()[0]


def test_neighbours_of_one_role_are_joined_except_the_results_of_tools():
    def message(role, content, **more):
        return {"role": role, "content": content, **more}

    picture, results = {"type": "image"}, [message("tool", "1"), message("tool", "2")]
    calls = [message("assistant", "", tool_calls=[name]) for name in "fg"]
    given = [message("user", "a"), message("user", [picture]), message("assistant", "b"), *calls]
    assert alternating([*given, *results, message("user", "c"), message("user", "d")]) == [
        message("user", [{"type": "text", "text": "a"}, picture]),
        message("assistant", "b", tool_calls=["f", "g"]),
        *results,
        message("user", "c\nd"),
    ]
