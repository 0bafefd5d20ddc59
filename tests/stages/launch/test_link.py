"""Every way in which a worker fails reaches its callers as an error that says how."""

import asyncio
import http.server
import threading

import pytest

from omnistage import DeadlineExceeded, Orchestrator, StageDied, StageError
from omnistage.stages.launch.link import Link
from omnistage.transport.messages import Downloading
from tests.support import function, gone, one, soon
from tests.support.faults import fragile

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("kill", "was killed by SIGKILL"),
        ("segfault", "was killed by SIGSEGV.*steps.py"),
        ("exit", "exited with status 139"),
        ("_exit", "exited with status 3\n.*Its last output:\nmy last words"),
        ("interrupt", "died: KeyboardInterrupt"),
    ],
)
async def test_a_dead_stage_fails_all_its_waiters_and_says_how(how, told):
    async with Orchestrator(one("act", retries=0)) as omni:
        errors = await asyncio.gather(
            omni.generate(how), omni.generate("x"), return_exceptions=True
        )
    for error in errors:
        with pytest.raises(StageDied, match=rf"(?s)stage 'f' \(replica 0\) {told}"):
            raise error


async def test_step_timeout_covers_an_await():
    config = one("Barrier", init_kwargs={"parties": 2}, step_timeout=0.3, retries=0)
    async with Orchestrator(config) as omni:
        with pytest.raises(StageDied, match="step_timeout"):
            await omni.generate("alone")


async def test_one_load_error_stops_the_stages_that_still_load():
    stages = {
        "slow": function("Counter", init_kwargs={"load_s": 1000}),
        "bad": function("Counter", init_kwargs={"fail": True}),
    }
    omni = Orchestrator({"stages": stages})
    with pytest.raises(StageError, match="'bad' failed to load: OSError: the weights") as caught:
        await omni.start()
    assert "steps.py" in caught.value.traceback
    assert all(gone(replicas[0].pid) for replicas in omni.health().values())


async def test_step_timeout_ends_a_stuck_step_and_spares_many_that_together_take_longer():
    async with fragile("nap", step_timeout=0.5, retries=0) as omni:
        await asyncio.gather(*(omni.generate({"seconds": 0.02}) for _ in range(35)))
        with pytest.raises(StageDied, match=r"(?s)step_timeout of 0.5 s.*steps.py"):
            await omni.generate({"seconds": 1000})
        assert (await omni.generate({"seconds": 0}))["f"].value == 0


async def test_init_timeout_ends_a_load_only_once_it_is_over(tmp_path, skip_ahead):
    async def start(name, init_timeout):
        meeting = {"meeting": [tmp_path / name, tmp_path / "gate"]}
        config = one("Counter", init_kwargs=meeting, init_timeout=init_timeout)
        async with Orchestrator(config) as omni:
            return (await omni.generate({}))["f"].value

    late, in_time = (asyncio.create_task(start(*each)) for each in (("a", 100), ("b", 200)))
    await soon(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
    await skip_ahead(100)
    with pytest.raises(DeadlineExceeded, match=r"stage 'f'.*init_timeout of 100 s"):
        await late
    (tmp_path / "gate").touch()
    assert await in_time == 1


class SlowHub(http.server.BaseHTTPRequestHandler):
    """Serves one file, whose content it holds back until the server's `gate` is set."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in (("ETag", '"e"'), ("X-Repo-Commit", "a" * 40), ("Content-Length", "7")):
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.path.endswith("weights"):
            self.server.gate.wait(60)
        self.wfile.write(b"weights")

    def log_message(self, *_):
        pass


async def test_a_download_stops_the_init_clock_and_its_end_starts_it_again(
    tmp_path, monkeypatch, skip_ahead
):
    async def start(**init_kwargs):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": 0}
        config = one("Downloader", init_kwargs=init_kwargs, env=env, init_timeout=100)
        async with Orchestrator(config) as omni:
            return (await omni.generate({}))["f"].value

    heard, handle = [], Link._on_lifecycle
    monkeypatch.setattr(Link, "_on_lifecycle", lambda *args: heard.append(args[1]) or handle(*args))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as hub:
        hub.gate = threading.Event()
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        sound = asyncio.create_task(start(folder=str(tmp_path / "a")))
        stuck = asyncio.create_task(start(folder=str(tmp_path / "b"), then_s=1000))
        await soon(lambda: heard.count(Downloading(True)) == 2)
        await skip_ahead(1000)
        hub.gate.set()
        assert await sound == "weights"
        await soon(lambda: heard.count(Downloading(False)) == 2)
        hub.shutdown()
    assert not stuck.done()
    await skip_ahead(100)
    with pytest.raises(DeadlineExceeded, match="init_timeout"):
        await stuck


async def test_a_step_is_timed_by_default_and_a_death_quotes_no_request(caplog):
    async with fragile("note", retries=0) as omni:
        assert 3500 < (await omni.generate("a secret"))["f"].value <= 3601
        for prompt in ("crash", "raise a secret"):
            with pytest.raises(StageDied) as death:
                await omni.generate(prompt)
            assert "secret" not in str(death.value) and "secret" in death.value.traceback
    assert "checking a secret" in caplog.text
