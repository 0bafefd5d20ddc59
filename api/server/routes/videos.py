"""/v1/videos: jobs that outlive the call that made them."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from starlette.responses import Response

from ...orchestrator.config.references import ABSENT, follow
from ...orchestrator.observe.observer import Run
from ...stages.types.diffusion import DEFAULT_FPS, DiffusionOutput
from ...transport.errors import StageError
from ...transport.messages import Progress
from ...transport.values.media import as_image, mp4
from ...transport.values.references import opened
from ..endpoint import Endpoint
from ..errors import LATER, Problem, Refusal, invalid, refusal_of, unsupported
from ..request.bodies import File
from ..request.targets import Target
from ..response.answers import Answer
from ..response.rendering import off_loop
from ..service import Call, Service
from ..store import Owner
from .images import PaintingBody

MAX_JOBS = 1024  # unfinished, for each API key
_SHOWN_PROMPT = 1000


class VideoCreation(PaintingBody, kw_only=True):
    idle: ClassVar = {"n": (1,), "num_outputs_per_prompt": (1,)}

    seconds: Annotated[float, Meta(gt=0, le=1e6)] | str | None = None
    num_frames: Annotated[int, Meta(ge=1)] | None = None
    fps: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    input_reference: File = None


class Video(Struct, kw_only=True):
    id: str
    object: str = "video"
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    prompt: str
    revised_prompt: str | None = None
    seed: int
    size: str = ""
    seconds: str = ""
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    error: Problem | None = None
    warnings: list[str] = []


@dataclass
class Job:
    video: Video
    owner: Owner
    content: bytes = b""
    created: float = 0


class Listing(Struct, forbid_unknown_fields=True):
    after: str | None = None
    limit: Annotated[int, Meta(ge=0, le=1000)] = 100
    order: Literal["asc", "desc"] = "desc"


class Download(Struct):
    variant: str = "video"


async def _begin(call: Call, body: VideoCreation) -> tuple[Job, Run, Target, float]:
    target = call.service.target("videos")
    stage, order = target.stage, body.order(call, target)
    if order.value(stage, "n") not in (None, 1):
        raise invalid("n", "a job has one video; /v1/generate can answer with several")
    if body.input_reference is not None:
        given = body.input_reference
        source = given.get("image_url") if isinstance(given, dict) else given
        image = await call.intake.image("input_reference", source)
        order.put(stage, "image", image, "input_reference")
    rate = "frame_rate" if order.names(stage, "frame_rate") else "fps"
    if order.takes(stage, rate):  # if not, the rate is only the file's
        order.put(
            stage, rate, body.fps and (int(body.fps) if body.fps % 1 == 0 else body.fps), "fps"
        )
    rates = (body.fps, order.value(stage, "fps"), order.value(stage, rate), DEFAULT_FPS)
    fps = next(each for each in rates if isinstance(each, int | float))
    if body.seconds is not None and body.num_frames is not None:
        raise invalid("seconds", "cannot go with `num_frames`")
    order.put(stage, "num_frames", body.num_frames)
    if body.seconds is not None:
        order.put(stage, "num_frames", _frames(body.seconds, fps), "seconds")
    run = await call.start(order.request(), order.part, [stage])
    video = Video(
        id=f"video_{call.id}", model=call.service.model, prompt=body.prompt[:_SHOWN_PROMPT],
        seed=run.flight.seed, size=body.size or "", seconds=str(body.seconds or ""),
        created_at=int(time.time()),
    )  # fmt: skip
    return Job(video, call.owner, created=time.monotonic()), run, target, fps


def _frames(seconds: float | str, fps: float) -> int:
    """Most models make 4k + 1 or 8k + 1 frames, and round down to that."""
    try:
        if float(seconds) > 0:
            return round(float(seconds) * fps) + 1
    except (ValueError, OverflowError):
        pass
    raise invalid("seconds", f"expected a number above 0, got {seconds!r}")


async def _make(service: Service, job: Job, run: Run, target: Target, fps: float) -> None:
    video, answer = job.video, Answer(service.omni, target.output)
    async for happening in run:
        answer.check(happening)
        if isinstance(happening, Progress):
            video.status = "in_progress"
            video.progress = max(video.progress, 99 * happening.step // max(1, happening.total))
    output, frames = run.outputs[answer.stage], follow(target.output, run.outputs)
    if isinstance(output, DiffusionOutput) and output.video and target.output.path == ("video",):
        frames, encode = output.video[0], lambda: opened(output).mp4()
        fps = output.fps or fps
    else:
        encode = lambda: mp4(opened(frames), fps)  # noqa: E731
    if frames is ABSENT or frames is None:
        raise StageError(f"stage {answer.stage!r} made no video")
    job.content = await off_loop(encode)
    width, height, count = await off_loop(partial(_measured, frames))
    video.size, video.seconds = f"{width}x{height}", f"{count / fps:g}"
    revised = target.revised_prompt and follow(target.revised_prompt, run.outputs)
    video.revised_prompt = revised[:_SHOWN_PROMPT] if isinstance(revised, str) else None
    video.warnings = run.warnings


def _measured(frames: Any) -> tuple[int, int, int]:
    frames = opened(frames)
    return *as_image(frames[0]).size, len(frames)


async def _work(service: Service, job: Job, run: Run, target: Target, fps: float) -> None:
    video = job.video
    try:
        await _make(service, job, run, target, fps)
        service.store.make_room(job.owner, len(job.content))
        video.status, video.progress = "completed", 100
    except Exception as error:
        video.status, video.error, job.content = "failed", refusal_of(error).problem, b""
    video.completed_at = int(time.time())
    video.expires_at = service.store.put(job.owner, video.id, job, len(job.content))


async def create(call: Call, body: VideoCreation) -> Video:
    jobs = call.service.jobs
    if len(_unfinished(call)) >= MAX_JOBS:
        raise Refusal(429, "overloaded", f"{MAX_JOBS} videos are unfinished", None, LATER)
    job, run, target, fps = await _begin(call, body)
    task = asyncio.create_task(_work(call.service, job, run, target, fps))
    jobs[job.video.id] = job, task
    task.add_done_callback(lambda _: jobs.pop(job.video.id, None))
    task.add_done_callback(lambda _: run.flight.abort())
    call.runs.remove(run)
    return job.video


async def create_and_wait(call: Call, body: VideoCreation) -> Response:
    job, run, target, fps = await _begin(call, body)
    await _make(call.service, job, run, target, fps)
    return Response(job.content, media_type="video/mp4")


def _unfinished(call: Call) -> dict[str, Job]:
    return {id: job for id, (job, _) in call.service.jobs.items() if job.owner == call.owner}


def _jobs(call: Call) -> dict[str, Job]:
    kept = call.service.store.items(call.owner)
    return {job.video.id: job for job in kept if isinstance(job, Job)} | _unfinished(call)


def _job(call: Call) -> Job:
    id, service = call.http.path_params["video_id"], call.service
    job = service.jobs[id][0] if id in service.jobs else service.store.get(call.owner, id)
    if not isinstance(job, Job) or job.owner != call.owner:
        raise Refusal(404, "not_found", f"there is no video {id!r}")
    return job


async def retrieve(call: Call) -> Video:
    return _job(call).video


async def listed(call: Call, wish: Listing) -> Any:
    if not call.service.access.has_key("api"):
        problem = "a server without an API key cannot tell whose videos are whose, so it lists none"
        raise Refusal(403, "needs_api_key", f"{problem}; ask for one by its id, or set --api-key")
    jobs = sorted(_jobs(call).values(), key=lambda job: job.created)
    videos = [job.video for job in (jobs if wish.order == "asc" else jobs[::-1])]
    if wish.after is not None:
        if wish.after not in (ids := [video.id for video in videos]):
            raise invalid("after", f"there is no video {wish.after!r}")
        videos = videos[ids.index(wish.after) + 1 :]
    page = videos[: wish.limit]
    ends = {"first_id": page[0].id if page else None, "last_id": page[-1].id if page else None}
    return {"object": "list", "data": page, "has_more": len(videos) > len(page)} | ends


async def content(call: Call, wish: Download) -> Response:
    job = _job(call)
    if wish.variant != "video":
        raise unsupported("variant", wish.variant, ["video"])
    if job.video.status != "completed":
        why = job.video.error.message if job.video.error else "poll until it is completed"
        message = f"the video is {job.video.status}: {why}"
        raise Refusal(409, "video_not_ready", message, None, {"x-should-retry": "false"})
    return Response(job.content, media_type="video/mp4")


async def delete(call: Call) -> Any:
    id = _job(call).video.id
    if unfinished := call.service.jobs.pop(id, None):
        unfinished[1].cancel()
    if call.service.store.get(call.owner, id):
        call.service.store.discard(id)
    return {"id": id, "object": "video.deleted", "deleted": True}


_ONE, _MP4 = "/v1/videos/{video_id}", ("video/mp4",)
ENDPOINTS = [
    Endpoint("POST", "/v1/videos", "Start a video", create, VideoCreation, takes_forms=True),
    Endpoint("GET", "/v1/videos", "The videos that are kept", listed, query=Listing),
    Endpoint(
        "POST", "/v1/videos/sync", "Make a video and wait for it", create_and_wait, VideoCreation,
        takes_forms=True, gives=_MP4,
    ),
    Endpoint("GET", _ONE, "A video's status", retrieve),
    Endpoint("DELETE", _ONE, "Cancel or delete a video", delete),
    Endpoint("GET", f"{_ONE}/content", "Download a video", content, query=Download, gives=_MP4),
]  # fmt: skip
