"""Videos are made as jobs, which are stored within a bound and expire."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import openai
import psutil
import pytest
from PIL import Image

from omnistage.transport.values.media import mp4
from tests import families
from tests.support import eventually
from tests.support.server import content, embedded, metric, png, refusal, serving, step

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")


def films(folder, **serve):
    stage = step("film", defaults={"gate": folder / "gate"}, replicas=2, inline=True)
    return {"stages": {"f": stage}, "serve": {"routes": {"videos": {"stage": "f"}}, **serve}}


def played(data):
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        return np.stack(frames), file.streams.video[0].average_rate


def made(server, **fields):
    video = server.openai.videos.poll(server.openai.videos.create(**fields).id, poll_interval_ms=10)
    assert video.status == "completed", video.error
    return video, *played(server.openai.videos.download_content(video.id).content)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("videos")


@pytest.fixture(scope="module")
def server(folder):
    with embedded(films(folder), ["user"]) as running:
        yield running


def test_a_job_is_created_polled_downloaded_and_deleted(server, folder):
    videos = server.openai.videos
    job = videos.create(prompt="wait", size="32x16", seconds="4", extra_body={"fps": 2})
    assert (job.status, job.object) == ("queued", "video")
    eventually(lambda: videos.retrieve(job.id).status == "in_progress")
    assert 0 < videos.retrieve(job.id).progress < 100
    with pytest.raises(openai.ConflictError, match="in_progress"):
        videos.download_content(job.id)
    (folder / "gate").touch()
    done = videos.poll(job.id, poll_interval_ms=10)
    (folder / "gate").unlink()
    assert (done.status, done.progress, done.size, done.seconds) == (
        "completed",
        100,
        "32x16",
        "4.5",
    )
    openai.types.Video.model_validate(done.to_dict() | {"size": "1280x720"})  # it knows four
    frames, fps = played(videos.download_content(job.id).content)
    assert (frames.shape, fps) == ((9, 16, 32, 3), 2)
    with pytest.raises(openai.BadRequestError, match="supported: video"):
        videos.download_content(job.id, variant="spritesheet")
    assert videos.delete(job.id).deleted
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(job.id)


def test_a_config_says_where_the_revised_prompt_comes_from():
    stages = {
        "rewrite": step("rewrite", inputs={"idea": "request.prompt"}),
        "f": step("film", inputs={"prompt": "rewrite.value"}),
    }
    route = {"stage": "f", "revised_prompt": "rewrite.value"}
    with embedded({"stages": stages, "serve": {"routes": {"videos": route}}}) as server:
        assert made(server, prompt="sea")[0].revised_prompt == "night sky over sea"
        assert "without an API key" in refusal(server.http.get("/v1/videos"), 403)


def test_deleting_an_unfinished_job_cancels_it(server, folder):
    job = server.openai.videos.create(prompt="wait")
    assert server.load()["requests"] == 1
    server.openai.videos.delete(job.id)
    eventually(lambda: server.load()["requests"] == 0)
    (folder / "gate").touch()
    assert job.id not in [each.id for each in server.openai.videos.list()]
    made(server, prompt="next")


def test_a_failed_job_says_why_and_a_bad_one_is_refused_at_once(server):
    job = server.openai.videos.create_and_poll(prompt="raise", poll_interval_ms=10)
    assert job.status == "failed" and "on purpose" in job.error.message
    assert "on purpose" in refusal(server.http.get(f"/v1/videos/{job.id}/content"), 409)
    for fields, told in (
        ({"seconds": "soon"}, "seconds"),
        ({"seconds": "1000"}, "max_frames"),
        ({"seconds": "1", "num_frames": "5"}, "cannot go with"),
        ({"flow_shift": "3"}, "flow_shift"),
    ):
        assert told in refusal(server.http.post("/v1/videos", data={"prompt": "x"} | fields))


def test_the_list_pages_through_all(server):
    ids = [made(server, prompt=f"{number}")[0].id for number in range(3)]
    listed = [video.id for video in server.openai.videos.list(limit=2, order="asc")]
    assert listed[-3:] == ids and len(set(listed)) == len(listed)
    assert server.openai.videos.list().data[0].id == ids[-1]


def test_health_and_other_requests_are_answered_while_a_video_is_encoded(server, monkeypatch):
    encoding, may_finish = threading.Event(), threading.Event()

    def held_mp4(frames, fps):
        encoding.set()
        assert may_finish.wait(60)
        return mp4(frames, fps)

    monkeypatch.setattr("omnistage.server.routes.videos.mp4", held_mp4)
    with ThreadPoolExecutor() as pool:
        body = {"prompt": "noise", "size": "64x48", "num_frames": 4}
        answer = pool.submit(server.http.post, "/v1/videos/sync", json=body)
        assert encoding.wait(60)
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/v1/generate", json={"inputs": "quick"}).status_code == 200
        assert not answer.done()
        may_finish.set()
    assert played(answer.result().content)[0].shape == (4, 48, 64, 3)


def test_a_video_expires(tmp_path):
    with embedded(films(tmp_path, keep_seconds=0.05), ["user"]) as server:
        path = f"/v1/videos/{server.openai.videos.create(prompt='x').id}"
        eventually(lambda: server.http.get(path).status_code != 200)
        assert "keep_seconds" in refusal(server.http.get(path), 410)
        assert metric(server, "stored_bytes") == 0
        assert not server.openai.videos.list().data


def test_many_uploads_and_jobs_leave_no_file_and_are_bounded(tmp_path):
    (home := tmp_path / "home").mkdir(mode=0o555)
    (scratch := tmp_path / "tmp").mkdir()
    config = films(tmp_path, max_stored="30KB")
    with serving(config, "--api-key", "user", cwd=home, env={"TMPDIR": str(scratch)}) as server:
        process, ids = psutil.Process(server.process.pid), []
        for number in range(0, 200, 8):
            # Over a megabyte, an upload waits in a temporary file.
            upload = png(Image.new("RGB", (16, 16), (number, 0, 0))) + bytes(
                2**20 * (number % 16 == 0)
            )
            video, frames, _ = made(server, prompt="x", input_reference=upload)
            assert abs(frames[..., 0].mean() - number) < 4
            ids.append(video.id)
            if number == 16:
                descriptors = process.num_fds()
        assert 0 < metric(server, "stored_bytes") <= 30_000
        assert process.num_fds() <= descriptors + 2
        assert "max_stored" in refusal(server.http.get(f"/v1/videos/{ids[0]}"), 410)
        large = {"size": "160x160", "extra_body": {"num_frames": 8}, "poll_interval_ms": 10}
        assert (
            "max_stored"
            in server.openai.videos.create_and_poll(prompt="noise", **large).error.message
        )
        assert not [*home.iterdir(), *scratch.iterdir()]


@pytest.mark.system
def test_a_video_pipeline_needs_no_config_and_equals_stock(tmp_path):
    family = families.FAMILIES["wan"]
    pipe, request = family.build(), family.request(1, width=32, height=16, num_frames=9)
    pipe.save_pretrained(tmp_path)
    wanted = family.stock(pipe, request)
    stage = {"type": "diffusion", "model": tmp_path, "device": "cpu", "defaults": family.defaults}
    extra = request.inputs | request.params["p"] | {"seed": request.seed, "fps": 12}
    with embedded({"stages": {"p": stage}}) as server:
        video, frames, fps = made(server, prompt=extra.pop("prompt"), extra_body=extra)
        params = {"p": request.params["p"] | {"fps": 12}}
        body = {"inputs": request.inputs, "seed": request.seed, "params": params}
        (native,) = server.http.post("/v1/generate", json=body).json()["outputs"]["p"]["video"]
    assert (video.size, video.revised_prompt, fps) == ("32x16", request.inputs["prompt"], 12)
    assert np.array_equal(played(content(native["$video"]))[0], frames)
    assert frames.shape == wanted.shape
    luma = [0.299, 0.587, 0.114]  # the file keeps colour at half the resolution
    assert np.abs(frames @ luma - 255 * wanted @ luma).mean() < 6
