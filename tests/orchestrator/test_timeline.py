"""The timeline of requests across stages."""

import asyncio
from collections import defaultdict

import pytest

from omnistage import InvalidRequest, Orchestrator, StageError, SyncOrchestrator
from omnistage.orchestrator import timeline
from tests.support import function, one
from tests.support.diffusion import without_coder_trial
from tests.support.painter import PAINTING
from tests.support.traces import events, inside


@pytest.mark.anyio
@without_coder_trial()
async def test_the_timeline_shows_queueing_batches_and_hand_offs_across_stages(tmp_path):
    stages = {
        "f": function("act"),
        "p": PAINTING | {"max_batch_size": 2, "inputs": {"prompt": "f.value"}},
        "g": function("echo", inline=True, inputs={"prompt": "f.value"}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        await omni.generate("before")
        await omni.start_timeline()
        names = [f'"{n}"\n' for n in range(6)]
        results = await asyncio.gather(*(omni.generate("noon", request_id=n) for n in names))
        with pytest.raises(StageError):
            await omni.generate("raise", request_id="bad")
        with pytest.raises(InvalidRequest, match="path: "):
            await omni.stop_timeline(tmp_path)
        path = await omni.stop_timeline(tmp_path / "timeline.json")
        with pytest.raises(InvalidRequest, match="no timeline"):
            await omni.stop_timeline(path)

    pids = {each["args"]["name"]: each["pid"] for each in events(path, name="process_name")}
    assert list(pids) == ["requests", "stage f", "stage p", "stage g"]
    outcomes = {each["name"]: each["args"]["outcome"] for each in events(path, cat="request")}
    assert outcomes == dict.fromkeys(names, "done") | {"bad": "StageError"}
    batches = events(path, cat="step", pid=pids["stage p"])
    assert {each["name"] for each in batches} <= {"batch of 1", "batch of 2"}
    assert events(path, name="batch of 2", pid=pids["stage p"])
    for name, result in zip(names, results, strict=True):
        (request,) = events(path, cat="request", name=name)
        (first,) = events(path, cat="stage", name=name, pid=pids["stage f"])
        (second,) = events(path, cat="stage", name=name, pid=pids["stage p"])
        assert inside(second, request) and first["ts"] + first["dur"] <= second["ts"]
        own = [
            each for each in events(path, cat="phase", tid=second["tid"]) if inside(each, second)
        ]
        queued, running, _ = own
        assert [each["name"] for each in own] == ["queued", "running", "hand-off"]
        # The stage's own count leaves out the time that the request lay in its socket.
        assert queued["dur"] >= result.stats["p"].queue_s * 1e6 - 1000
        shared = [each for each in batches if name in each["args"]["requests"]]
        assert len(shared) == running["args"]["steps"] and all(inside(s, running) for s in shared)

    tracks = defaultdict(list)
    for each in events(path, ph="X"):
        tracks[each["tid"]].append(each)
    for own in tracks.values():  # Perfetto drops a slice that straddles another's end
        for a, b in ((a, b) for a in own for b in own if a["ts"] < b["ts"] < a["ts"] + a["dur"]):
            assert inside(b, a)
    starts, ends = (events(path, cat="hand-off", ph=phase) for phase in "sf")
    assert len(starts) == len(ends) == 3 * 6 + 1
    for start, end in zip(starts, ends, strict=True):
        assert start["id"] == end["id"] and start["ts"] <= end["ts"]
        for point in (start, end):
            assert any(inside(point | {"dur": 0}, each) for each in tracks[point["tid"]])


def test_a_full_timeline_says_so_and_keeps_what_it_has(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(timeline, "MAX_ENTRIES", 9)
    with SyncOrchestrator(one("echo", inline=True)) as omni:
        omni.start_timeline()
        assert [omni.generate(str(n))["f"].value for n in range(8)] == list("01234567")
        path = omni.stop_timeline(tmp_path / "timeline.json")
    assert len(events(path, cat="request")) == len(events(path, cat="step")) == 3
    assert caplog.text.count("the timeline is full") == 1
