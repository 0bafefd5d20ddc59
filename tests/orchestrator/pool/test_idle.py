"""Stages that sleep after their `idle_timeout`, and wake for the next request."""

import pytest
import torch

from omnistage import ConfigError, StageAsleep, StageError, SyncOrchestrator
from tests.support import ROOT, distance, eventually, one, states, together
from tests.support.painter import PAINTING, UNBATCHED

EXTENSION = f"{ROOT}/tests/support/idle_steps.py:RoomForOne"
STAGE = PAINTING | UNBATCHED | {"worker_extension": EXTENSION}


@pytest.fixture(autouse=True)
def room(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "room"


def paint(omni, stage="p"):
    return omni.generate("dawn sky over sea", seed=1, outputs=[stage], timeout=60)[stage].images[0]


def dozes(omni, stage="p"):
    eventually(
        lambda: states(omni, stage) == ["asleep"] and omni.health()[stage][0].wakes_on_request
    )


def test_an_idle_stage_frees_its_weights_and_gives_the_same_picture_after_waking(room):
    with SyncOrchestrator({"stages": {"p": STAGE | {"idle_timeout": 0.1}}}) as omni:
        first = paint(omni)
        for _ in range(2):
            dozes(omni)
            assert not room.exists()
            assert distance(paint(omni), first) == 0
        assert omni.health()["p"][0].restarts == 0


def test_a_control_call_wakes_an_idle_stage_and_its_change_outlasts_the_next_sleep():
    with SyncOrchestrator({"stages": {"p": STAGE | {"idle_timeout": 0.1}}}) as omni:
        first = paint(omni)
        dozes(omni)
        assert omni.rpc("p", "devices") == [["cpu"]]
        dozes(omni)
        omni.update_weights("p", {"vae.decoder.conv_out.bias": torch.ones(3)})
        changed = paint(omni)
        dozes(omni)
        assert distance(paint(omni), changed) == 0 < distance(changed, first)


def test_a_stage_that_the_user_put_to_sleep_does_not_wake_for_a_request():
    with SyncOrchestrator({"stages": {"p": STAGE | {"idle_timeout": 0.1}}}) as omni:
        dozes(omni)
        omni.sleep("p")
        with pytest.raises(StageAsleep):
            paint(omni)
        assert not omni.health()["p"][0].wakes_on_request
        omni.wake_up("p")
        dozes(omni)


def test_stages_that_do_not_fit_together_load_and_serve_in_turn(room):
    stages = {name: STAGE | {"idle_timeout": 3600} for name in "abc"}
    with SyncOrchestrator({"stages": stages}) as omni:
        assert [states(omni, name) for name in "abc"] == [["asleep"], ["asleep"], ["ready"]]
        first = paint(omni, "a")
        assert room.read_text() == "a" and states(omni, "c") == ["asleep"]
        for result in together(omni, ["dawn sky over sea"] * 3):  # each needs all three stages
            assert len(result.outputs) == 3
        assert distance(paint(omni, "b"), first) == 0


def test_requests_fail_if_the_stage_cannot_wake_and_later_ones_try_again(room):
    with SyncOrchestrator({"stages": {"p": STAGE | {"idle_timeout": 0.1}}}) as omni:
        dozes(omni)
        room.write_text("a trainer")
        with pytest.raises(StageError, match=r"a trainer has the memory \(while it was waking\)"):
            paint(omni)
        room.unlink()
        assert paint(omni).size


def test_a_stage_without_weights_refuses_the_option():
    with pytest.raises(ConfigError, match="idle_timeout: a function stage has no weights"):
        SyncOrchestrator(one("echo", idle_timeout=1))
