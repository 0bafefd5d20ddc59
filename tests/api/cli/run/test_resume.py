"""Which changes `--resume` accepts, and the trace that the manifest keeps of them."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from msgspec import structs

from omnistage.cli.run.code import CodeRevisions
from omnistage.cli.run.digests import LIMITS, SCHEDULING, Settings
from omnistage.orchestrator.config.schema import load_config
from omnistage.orchestrator.results import ReplicaHealth
from omnistage.stages.types import STAGE_TYPES
from tests.support import lines
from tests.support.text_models import tiny, words

STEPS = """
def repeat(prompt, times):
    if prompt == "bad" and times < 3:
        raise MemoryError
    return prompt * times

def nothing(prompt):
    return b""
"""
REPEAT = {"type": "function", "call": "./steps.py:repeat", "inline": True, "defaults": {"times": 1}}


@pytest.fixture
def run(cli, monkeypatch):
    """Writes the config and the rows, and runs them into `out`."""

    def run(stages, rows, *flags, status=0):
        Path("p.yaml").write_text(json.dumps({"stages": stages}))
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        job = ["run", "p.yaml", "--prompts", "rows.jsonl", "--out", "out", "--resume"]
        return cli(*job, *flags, status=status)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("steps.py").write_text(STEPS)
    return run


def records():
    return {r["inputs"]["prompt"]: r for r in map(json.loads, lines(Path("out/manifest.jsonl")))}


def values(stage="f"):
    made = {prompt: record["stages"].get(stage) for prompt, record in records().items()}
    return {prompt: entry and entry["value"] for prompt, entry in made.items()}


def test_scheduling_may_change_and_results_may_not(run):
    run({"f": REPEAT}, ["a"])
    flags = ["--set=f.max_batch_size=1", "--set=f.replicas=2", "--set=f.retries=0"]
    assert "1 finished, 1 finished earlier" in run({"f": REPEAT}, ["a", "b"], *flags)
    refused = run({"f": REPEAT}, ["a", "b", "c"], "--set=f.defaults.times=2", status=2)
    assert "in stages.f." in refused and "--allow-changes" in refused
    assert "stages.g" in run({"f": REPEAT, "g": REPEAT}, ["a"], status=2)
    assert values() == {"a": "a", "b": "b"}

    run({"f": REPEAT}, ["a", "b", "c"], "--set=f.defaults.times=2", "--allow-changes")
    assert values() == {"a": "a", "b": "b", "c": "cc"}
    a, b, c = (records()[prompt]["config_digests"] for prompt in "abc")
    assert a == b != c


def test_anything_may_change_while_no_row_is_finished(run):
    run({"f": REPEAT}, ["bad"], "--seed=1", status=1)
    run({"g": REPEAT}, ["bad"], "--seed=2", "--set=g.defaults.times=3")
    assert values("g") == {"bad": "badbadbad"} and records()["bad"]["seed"] == 2


def test_a_default_that_the_finished_rows_override_may_change(run):
    rows = [{"prompt": "a", "params": {"f": {"times": 2}}}, "bad"]
    run({"f": REPEAT}, rows, status=1)
    assert "1 finished earlier" in run({"f": REPEAT}, rows, "--set=f.defaults.times=3")
    assert values() == {"a": "aa", "bad": "badbadbad"}


def test_a_stage_that_the_finished_rows_skipped_may_change_but_not_its_condition(run):
    when = {"from": "request.prompt", "equals": "bad"}
    stages = {"f": REPEAT | {"when": when}}
    run(stages, ["a", "bad"], status=1)
    assert "in stages.f." in run(stages, ["a", "bad"], "--set=f.when.equals=a", status=2)
    run(stages, ["a", "bad"], "--set=f.defaults.times=3")
    assert values() == {"a": None, "bad": "badbadbad"}


def test_a_fix_of_the_code_resumes_and_leaves_a_trace(run):
    run({"f": REPEAT}, ["a", "bad"], status=1)
    Path("steps.py").write_text(STEPS.replace("times < 3", "times < 0"))
    assert "stage 'f' has new code" in run({"f": REPEAT}, ["a", "bad", "c"])
    old, fixed, new = (records()[prompt]["code_revisions"]["f"] for prompt in ("a", "bad", "c"))
    assert old != fixed == new and values()["bad"] == "bad"


def test_a_code_revision_covers_imported_neighbours_hooks_and_restarts(tmp_path):
    files = {
        "main.py": "import json\ndef f(x):\n    from kit.inner import g",
        "kit/inner.py": "from . import deep",
        "kit/deep.py": "",
        "hook.py": "",
        "unrelated.py": "",
    }
    (tmp_path / "kit").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    edge = {"from": "request.x", "transform": f"{tmp_path}/hook.py:h"}
    stage = {"type": "function", "call": f"{tmp_path}/main.py:f", "inputs": {"x": edge}}
    stages = load_config({"stages": {"f": stage}}).stages
    at_start = CodeRevisions(stages)
    first = before = at_start.current["f"]
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n# edited {name}")
        after = CodeRevisions(stages).current["f"]
        assert (after == before) == (name == "unrelated.py"), name
        before = after

    health = ReplicaHealth("ready", 1, 0, [], 0, "calls", "", None)
    at_start.follow_restarts({"f": [health]})
    assert at_start.current == {"f": first}
    at_start.follow_restarts({"f": [structs.replace(health, restarts=1)]})
    assert at_start.current == {"f": f"{first},{after}"}


def digests(warned=False, **options):
    settings = Settings({"w": {"type": "text", "model": "a/b"} | options}, ["w"], None)
    return settings.digests(params={}, ran=["w"], warned=warned)


def test_digests_of_version_2_never_change():
    assert digests(defaults={"top_p": 0.5}, env={"A": 1}) == {
        "stages.w": "47dc3edc25bdb94f",
        "outputs": "f4a4a39f0fd5c86d",
    }


def test_digests_tell_apart_what_changes_results():
    different = [
        {},
        {"device": "cpu"},  # its default dtype is float32
        {"dtype": "float16"},
        {"env": {"MODE": "fast"}},
        {"per_replica": [{}, {"env": {"MODE": "fast"}}]},
        {"type": "diffusion"},
        {"type": "diffusion", "parallel": {"vae": 2}},  # it decodes in tiles
        {"type": "theirs"},
        {"type": "theirs", "address": "Main Street"},
        *({"defaults": {"x": x}} for x in (None, float("inf"), float("nan"), {1: 0}, {"1": 0})),
    ]
    assert len({digests(**options)["stages.w"] for options in different}) == len(different)
    assert digests(True, max_model_len=64) != digests(True)


@pytest.mark.parametrize(
    "options",
    [
        {"step_timeout": 600, "system": None, "defaults": {}, "revision": "abc"},
        {"per_replica": [{"device": "cuda:0"}, {"device": "cuda:1"}], "parallel": {"tensor": 2}},
        {"env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}},
        {"max_model_len": 64, "optional": True},
        {"idle_timeout": 60, "reuse": False, "standby": False, "encoder_cache_memory": "1GiB"},
    ],
)
def test_digests_ignore_what_does_not_change_results(options):
    assert digests(**options) == digests()


def test_every_ignored_option_exists():
    assert {
        n for kind in STAGE_TYPES.values() for n in kind.__struct_fields__
    } >= SCHEDULING | LIMITS


def test_empty_bytes_count_as_saved_and_an_emptied_picture_does_not(run):
    stages = {"f": {"type": "function", "call": "./steps.py:nothing", "inline": True}}
    run(stages, ["a"])
    assert "0 finished, 1 finished earlier" in run(stages, ["a"])
    manifest = Path("out/manifest.jsonl")
    manifest.write_text(manifest.read_text().replace(".bin", ".png"))
    Path("out", records()["a"]["files"][0]).touch()
    assert "earlier" not in run(stages, ["a"])


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_a_manifest_that_an_editor_saved_loses_no_row(run, ending):
    run({"f": REPEAT}, ["é\x85", "b"])
    manifest = Path("out/manifest.jsonl")
    before = manifest.read_bytes()
    manifest.write_bytes(b"\xef\xbb\xbf" + ending.join(before.splitlines()))
    assert "0 finished, 2 finished earlier" in run({"f": REPEAT}, ["é\x85", "b"])
    assert manifest.read_bytes() == before
    manifest.write_bytes(b"[%s]" % b",".join(before.splitlines()))
    assert "line 1: Expected `object`" in run({"f": REPEAT}, ["b"], status=2)


def test_no_message_prints_a_files_terminal_escapes(run, cli):
    odd = "\x1b[2Jodd"
    printed = [
        run({"f": REPEAT | {odd: 1}}, ["a"], status=2),
        run({"f": REPEAT}, [{odd: 1}], status=2),
        run({"f": REPEAT}, [{"files": {"image": odd}}], status=2),
        run({"f": REPEAT | {"inputs": {odd: "request.prompt"}}}, ["a"], "-v", status=2),
        cli("check", "p.yaml"),
    ]
    assert all("odd" in each and "\x1b" not in each for each in printed)


def test_version(cli):
    assert cli("--version") == f"omnistage {version('omnistage')}\n"


def test_a_stage_that_is_only_called_takes_columns_and_may_not_change(run):
    Path("steps.py").write_text(
        "def spell(prompt, times: int):\n    yield from prompt * times\n"
        "async def ask(prompt, g):\n    return ''.join((await g(prompt=prompt)).value)"
    )
    ask = {"type": "function", "call": "./steps.py:ask", "inline": True, "calls": ["g"]}
    stages = {"f": ask, "g": REPEAT | {"call": "./steps.py:spell"}}
    rows = ["a", {"prompt": "b", "g.times": "2"}]
    run(stages, rows)
    assert values() == {"a": "a", "b": "bb"} and records()["a"]["called"] == {"g": None}
    assert "2 finished earlier" in run(stages, rows, "--set=g.max_batch_size=1")
    assert "in stages.g." in run(stages, rows, "--set=g.defaults.times=3", status=2)


@pytest.mark.system
def test_the_weights_of_a_model_that_is_only_called_may_not_change(run):
    model = tiny()
    for part in (model, words()):
        part.save_pretrained("model")
    Path("steps.py").write_text(
        "async def ask(prompt, g):\n    return (await g(prompt=prompt, max_tokens=1)).text"
    )
    ask = {"type": "function", "call": "./steps.py:ask", "inline": True, "calls": ["g"]}
    stages = {"f": ask, "g": {"type": "text", "model": "./model", "device": "cpu"}}
    run(stages, ["a"])
    model.lm_head.weight.data += 1
    model.save_pretrained("model")
    assert "g (it was local" in run(stages, ["a", "b"], status=2)
    assert records().keys() == {"a"}
