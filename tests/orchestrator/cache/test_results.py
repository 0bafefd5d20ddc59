"""What the result cache reuses of function stages, and every change that it must notice."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest

from omnistage import (
    Aborted,
    Chunk,
    ConfigError,
    Orchestrator,
    StageError,
    SyncOrchestrator,
    TextDelta,
)
from omnistage.orchestrator.config.schema import load_config
from tests.support import function, lines, one, together

STEPS = """
from helpers.words import MARK
from omnistage import TextDelta

def note(name):
    with open("log", "a") as log:
        print(name, file=log)

def first(prompt, times=1):
    note("first")
    return prompt * times + MARK

def same(value):
    note("same")
    return value

def read(path):
    return open(path).read()

def words(prompt):
    note("words")
    yield from map(TextDelta, prompt)
    yield len(prompt)
    return "done"

async def twice(prompt, first):
    return [(await first(prompt=prompt)).value for _ in range(2)]

class Scaled:
    def __init__(self, table=None):
        self.factor = int(open(table).read()) if table else 1
    def __call__(self, n):
        return n * self.factor
    def set(self, factor):
        self.factor = factor
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("helpers").mkdir()
    Path("helpers/words.py").write_text("MARK = '!'")
    Path("steps.py").write_text(STEPS)
    Path("last.py").write_text("def last(text):\n    return text + 'a'\n")


def step(name, **options):
    return {"type": "function", "call": f"./steps.py:{name}", "reuse": True, **options}


def cached(**stages):
    return SyncOrchestrator({"stages": stages, "result_cache": "cache"})


def runs():
    return lines(Path("log"))


def reused(result):
    return {stage: stats.reused for stage, stats in result.stats.items()}


def once(request="x", options=None, **keywords):
    """Run one request in a new orchestrator. Return the value, and whether it was reused."""
    with cached(f=options or step("first")) as omni:
        result = omni.generate(request, **keywords)
    return result["f"].value, result.stats["f"].reused


def test_only_the_stage_that_was_edited_runs_again_after_a_restart():
    last = step("", inputs={"text": "f.value"}) | {"call": "./last.py:last"}
    for ending, expected in (("a", [False, False]), ("a", [True, True]), ("b", [True, False])):
        Path("last.py").write_text(f"def last(text):\n    return text + '{ending}'\n")
        with cached(f=step("first"), g=last) as omni:
            result = omni.generate("x")
        assert result["g"].value == f"x!{ending}" and [*reused(result).values()] == expected
    assert runs() == ["first"]


def test_a_function_takes_part_only_with_reuse():
    assert [once(options=step("first", reuse=None)) for _ in range(2)] == [("x!", False)] * 2
    assert not list(Path("cache").glob("*/*"))


def test_another_input_parameter_or_salt_is_a_miss_and_the_seed_is_none_of_its_business():
    with cached(f=step("first")) as omni:
        for request in ({}, {"params": {"f": {"times": 2}}}, {"cache_salt": "mine"}):
            assert not omni.generate("x", **request).stats["f"].reused
            assert omni.generate("x", **request, tenant="other", priority=1).stats["f"].reused
        assert omni.generate("y")["f"].value == "y!"


def test_values_that_compare_equal_but_differ_are_not_confused():
    arrays = np.zeros(4, np.int32), np.zeros(4, np.float32), np.zeros((2, 2), np.float32)
    values = [1, 1.0, True, "1", b"1", [1], {"a": 1, "b": 2}, {"b": 2, "a": 1}, *arrays]
    with cached(f=step("same")) as omni:
        for was_reused in (False, True):
            results = together(omni, [{"value": value} for value in values])
            assert [repr(result["f"].value) for result in results] == [*map(repr, values)]
            assert {result.stats["f"].reused for result in results} == {was_reused}


def test_a_large_value_counts_by_its_content_and_a_callers_edit_does_not_reach_the_store():
    with cached(f=step("same"), g=step("same", inputs={"value": "f.value"}, env={"A": 1})) as omni:
        value = np.zeros(2**20)
        omni.generate({"value": value})["g"].value[:] = 7
        again = omni.generate({"value": value})
        assert reused(again) == {"f": True, "g": True} and not again["g"].value.any()
        value[-1] = 1
        assert omni.generate({"value": value})["g"].value[-1] == 1


def test_an_edit_of_an_imported_module_is_a_miss_and_undoing_it_is_a_hit():
    assert once() == ("x!", False)
    Path("helpers/words.py").write_text("MARK = '??'")
    assert once() == ("x??", False)
    Path("helpers/words.py").write_text("MARK = '!'")
    assert once() == ("x!", True)


def test_an_edit_reaches_the_key_only_once_the_stage_runs_the_new_code():
    with cached(f=step("first")) as omni:
        Path("helpers/words.py").write_text("MARK = '??'")
        assert omni.generate("x")["f"].value == "x!"
        omni.restart("f")
        assert omni.generate("x")["f"].value == "x??"
    assert once() == ("x??", True)


def test_options_count_unless_they_only_schedule():
    once()
    assert once(options=step("first", replicas=2, max_batch_size=1, retries=0))[1]
    assert not once(options=step("first", env={"FLAVOUR": "x"}))[1]


def test_a_file_that_an_option_or_an_input_names_counts():
    for text in ("2", "30"):
        Path("table").write_text(text)
        scaled = step("Scaled", init_kwargs={"table": "table"})
        assert [once({"n": 1}, scaled) for _ in range(2)] == [(int(text), False), (int(text), True)]
        assert once({"path": "table"}, step("read")) == (text, False)


def test_another_installed_library_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    once()
    Path("new-1.dist-info").mkdir()
    Path("new-1.dist-info/RECORD").write_text("new.py,sha256=x,1")
    assert [once()[1] for _ in range(2)] == [False, True]


def test_an_rpc_that_changes_the_stage_is_a_miss_and_its_outputs_stay_out_of_the_next_run():
    with cached(f=step("Scaled")) as omni:
        assert omni.generate({"n": 2})["f"].value == 2
        omni.rpc("f", "set", 5)
        assert [omni.generate({"n": n})["f"].value for n in (2, 3)] == [10, 15]
        assert omni.generate({"n": 3}).stats["f"].reused
    assert once({"n": 3}, step("Scaled")) == (3, False)


@pytest.mark.anyio
async def test_an_output_is_not_stored_under_the_state_from_before_it_ran():
    config = {"stages": {"f": step("Scaled")}, "result_cache": "cache"}
    async with Orchestrator(config) as omni:
        result, _ = await asyncio.gather(omni.generate({"n": 2}), omni.rpc("f", "set", 5))
        assert result["f"].value == 10  # The RPC passed the request while that was looked up.
    assert not list(Path("cache").glob("*/*"))


def test_a_reused_stream_has_its_text_in_one_piece_even_if_nobody_read_the_first():
    with cached(f=step("words")) as omni:
        assert omni.generate("ab" * 2000)["f"].value == "done"
        with omni.stream("ab" * 2000) as events:
            text, chunk, _, result = events
    assert (text, chunk) == (TextDelta("ab" * 2000, "f"), Chunk(4000, "f"))
    assert result["f"].value == "done" and runs() == ["words"]


def test_items_and_calls_are_reused_one_by_one():
    each = step("same", inputs={"value": {"from": "request.values", "each": True}})
    caller = step("twice", calls=["first"], reuse=None, inputs={"prompt": "request.prompt"})
    with cached(f=each, first=step("first"), g=caller) as omni:
        for values, expected in (([1], False), ([1, 2], False), ([2, 1], True)):
            result = omni.generate({"values": values, "prompt": "x"})
            assert [item.value for item in result["f"]] == values
            assert result.stats["f"].reused == expected and result["g"].value == ["x!"] * 2
    assert sorted(runs()) == ["first", "same", "same"] and result.stats["first"].reused


def test_misses_that_arrive_together_still_share_a_batch():
    with cached(f=step("same", batched=True)) as omni:
        results = together(omni, [{"value": n} for n in range(8)])
    assert {result.stats["f"].largest_batch for result in results} == {8}


def test_a_failure_is_not_stored_and_a_damaged_entry_is_made_again():
    with cached(f=step("read")) as omni:
        with pytest.raises(StageError):
            omni.generate({"path": "absent"})
        assert not list(Path("cache").glob("*/*"))
    once()
    (entry,) = Path("cache").glob("*/*")
    for damage in (lambda data: data[:-9], lambda data: data.replace(b"x!", b"y!")):
        entry.write_bytes(damage(entry.read_bytes()))
        assert [once(), once()] == [("x!", False), ("x!", True)]


def test_requests_go_on_if_the_folder_cannot_be_written_to_any_more(caplog):
    with cached(f=step("first")) as omni:
        os.rmdir("cache")
        Path("cache").touch()
        assert [omni.generate("x")["f"].value for _ in range(3)] == ["x!"] * 3
    assert 1 <= sum("result_cache" in record.message for record in caplog.records) <= 2


@pytest.mark.anyio
async def test_a_request_that_is_aborted_while_it_is_looked_up_never_runs():
    async with Orchestrator({"stages": {"f": step("first")}, "result_cache": "cache"}) as omni:
        running = asyncio.ensure_future(omni.generate("x", request_id="r"))
        await asyncio.sleep(0)
        assert await omni.abort("r")
        with pytest.raises(Aborted):
            await running
        await omni.generate("y")
    assert runs() == ["first"]


def test_a_closure_counts_with_what_it_holds():
    def marked(mark):
        return lambda prompt: prompt + mark

    outcomes = [once(options=step("") | {"call": marked(mark)}) for mark in "aba"]
    assert outcomes == [("xa", False), ("xb", False), ("xa", True)]


def test_a_bad_setting_is_refused():
    with pytest.raises(ConfigError, match="result_cache_size: has no effect"):
        load_config(one("echo") | {"result_cache_size": "1GB"})
    with pytest.raises(ConfigError, match="reuse: its callees may change"):
        load_config({"stages": {"f": step("twice", calls=["first"]), "first": function("echo")}})
    Path("cache").touch()
    with pytest.raises(ConfigError, match=r"result_cache: .*cache: File exists"):
        once()
