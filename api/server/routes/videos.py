"""/v1/videos and the routes under it. A video is a job that outlives the call that started it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from starlette.responses import Response

from ...orchestrator.config.references import ABSENT, follow
from ...orchestrator.routes.answers import Answer
from ...stages.options.outputs import MediaOutput
from ...stages.types.diffusion import DEFAULT_FPS
from ...transport.errors import Overloaded, StageError
from ...transport.messages import Progress
from ...transport.values.media import as_image, mp4
from ...transport.values.references import dereference
from ..auth import Owner
from ..call import Call
from ..endpoint import Router
from ..errors import NO_RETRY, APIError, Problem, as_api_error, check_supported, invalid
from ..request.bodies import File
from ..response.rendering import encode_in_thread
from ..service import Service
from .images import DiffusionBody

router = Router()
MAX_JOBS = 1024  # Unfinished jobs, for each API key.
_SHOWN_PROMPT = 1000  # The characters of a prompt that a job keeps.
_MP4 = "video/mp4"


class VideoCreation(DiffusionBody, kw_only=True):
    """A prompt to generate a video from, with an optional first picture."""

    no_ops: ClassVar = {"n": (1,), "num_outputs_per_prompt": (1,)}

    seconds: Annotated[float, Meta(gt=0, le=1e6)] | str | None = None
    num_frames: Annotated[int, Meta(ge=1)] | None = None
    fps: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    input_reference: File = None


class Video(Struct, kw_only=True):
    """A job's status, as OpenAI's clients read it."""

    id: str
    object: str = "video"
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    prompt: str
    revised_prompt: str | None = None
    seed: int
    size: str
    seconds: str
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    error: Problem | None = None
    warnings: list[str] = []


class Listing(Struct, forbid_unknown_fields=True):
    """The query that selects a page of videos."""

    after: str | None = None
    limit: Annotated[int, Meta(ge=0, le=1000)] = 100
    order: Literal["asc", "desc"] = "desc"


class Download(Struct):
    """The query of a download."""

    variant: str = "video"


@dataclass
class Job:
    """One video. It is in `Service.jobs` while it is made, and in the store afterwards.

    A job does not keep its request, whose raw frames would take memory beyond `max_stored`.
    """

    video: Video
    owner: Owner
    fps: float
    content: bytes = b""
    created: float = field(default_factory=time.monotonic)

    async def make(self, answer: Answer) -> None:
        """Follow the request's progress to its end, and encode its video."""
        video = self.video
        async for event in answer.run:
            answer.check(event)
            if isinstance(event, Progress):
                video.status = "in_progress"
                video.progress = max(video.progress, 99 * event.step // max(1, event.total))
        await encode_in_thread(self._encode, answer)
        revised = answer.revised_prompt
        video.revised_prompt = revised[:_SHOWN_PROMPT] if isinstance(revised, str) else None
        video.warnings = answer.run.warnings

    def _encode(self, answer: Answer) -> None:
        output, frames = answer.output, follow(answer.source, answer.run.outputs)
        if frames is ABSENT or frames is None:
            raise StageError(f"stage {answer.stage!r} made no video")
        if isinstance(output, MediaOutput) and output.video and answer.source.path == ("video",):
            output = dereference(output)
            frames, fps, self.content = output.video[0], output.fps or self.fps, output.mp4()
        else:
            frames, fps = dereference(frames), self.fps
            self.content = mp4(frames, fps)
        width, height = as_image(frames[0]).size
        self.video.size, self.video.seconds = f"{width}x{height}", f"{len(frames) / fps:g}"

    async def make_and_store(self, answer: Answer, service: Service) -> None:
        """Make the video, and move the job to the store, whether it has completed or failed."""
        video, store = self.video, service.store
        try:
            await self.make(answer)
            store.make_room(self.owner, len(self.content))
            video.status, video.progress = "completed", 100
        except Exception as error:
            video.status, video.error, self.content = "failed", as_api_error(error).problem, b""
        video.completed_at = int(time.time())
        video.expires_at = store.put(self.owner, video.id, self, len(self.content))
        del service.jobs[video.id]


async def _start(call: Call, body: VideoCreation) -> tuple[Job, Answer]:
    builder = body.builder(call, "videos")
    if builder.value("n") not in (None, 1):
        raise invalid("n", "a job has one video; /v1/generate can answer with several")
    if (given := body.input_reference) is not None:
        source = given.get("image_url") if isinstance(given, dict) else given
        builder.put("image", await call.uploads.image("input_reference", source), "input_reference")
    rate = "frame_rate" if builder.declares("frame_rate") else "fps"
    if body.fps and builder.takes(rate):  # Otherwise the rate applies only to the file.
        builder.put(rate, int(body.fps) if body.fps % 1 == 0 else body.fps, "fps")
    rates = (body.fps, builder.value("fps"), builder.value(rate), DEFAULT_FPS)
    fps = next(each for each in rates if isinstance(each, int | float))
    if body.seconds is not None and body.num_frames is not None:
        raise invalid("seconds", "cannot go with `num_frames`")
    builder.put("num_frames", body.num_frames)
    if body.seconds is not None:
        builder.put("num_frames", _frame_count(body.seconds, fps), "seconds")
    answer = await call.ask(builder, [builder.stage])
    video = Video(
        id=f"video_{call.id}",
        model=call.service.model,
        prompt=body.prompt[:_SHOWN_PROMPT],
        seed=answer.run.seed,
        size=body.size or "",
        seconds=str(body.seconds or ""),
        created_at=int(time.time()),
    )
    return Job(video, call.owner, fps), answer


def _frame_count(seconds: float | str, fps: float) -> int:
    """Add one frame, since most models make 4k + 1 or 8k + 1 frames and round down to that."""
    with suppress(ValueError, OverflowError):
        if float(seconds) > 0:
            return round(float(seconds) * fps) + 1
    raise invalid("seconds", f"expected a number above 0, got {seconds!r}")


def _unfinished(call: Call) -> list[Job]:
    jobs = (job for service in call.server.services.values() for job, _ in service.jobs.values())
    return [job for job in jobs if job.owner == call.owner]


def _find(call: Call) -> Job:
    id = call.http.path_params["video_id"]
    for service in call.server.services.values():
        job = service.jobs[id][0] if id in service.jobs else service.store.get(call.owner, id)
        if isinstance(job, Job) and job.owner == call.owner:
            call.choose(service.model)
            return job
    raise APIError(404, "not_found", f"there is no video {id!r}")


@router.add("POST", "/v1/videos", takes_forms=True)
async def create(call: Call, body: VideoCreation) -> Video:
    """Start a video."""
    if len(_unfinished(call)) >= MAX_JOBS:
        raise Overloaded(f"{MAX_JOBS} videos are unfinished")
    job, answer = await _start(call, body)
    task = asyncio.create_task(job.make_and_store(answer, call.service))
    call.service.jobs[job.video.id] = job, task
    # From here on the request ends with the task, and not with the call.
    task.add_done_callback(lambda _: answer.run.abort())
    call.runs.remove(answer.run)
    return job.video


@router.add("POST", "/v1/videos/sync", takes_forms=True, gives=(_MP4,))
async def create_and_wait(call: Call, body: VideoCreation) -> Response:
    """Make a video and wait for it."""
    job, answer = await _start(call, body)
    await job.make(answer)
    return Response(job.content, media_type=_MP4)


@router.add("GET", "/v1/videos", covers_all=True)
async def list_videos(call: Call, query: Listing) -> Any:
    """List the videos that are kept."""
    if not call.server.access.has_key("api"):
        problem = "a server without an API key cannot tell whose videos are whose, so it lists none"
        raise APIError(403, "needs_api_key", f"{problem}; ask for one by its id, or set a key")
    stores = (service.store for service in call.server.services.values())
    stored = [job for store in stores for job in store.items(call.owner) if isinstance(job, Job)]
    jobs = sorted(stored + _unfinished(call), key=lambda job: job.created)
    videos = [job.video for job in (jobs if query.order == "asc" else reversed(jobs))]
    if query.after is not None:
        if query.after not in (ids := [video.id for video in videos]):
            raise invalid("after", f"there is no video {query.after!r}")
        videos = videos[ids.index(query.after) + 1 :]
    page = videos[: query.limit]
    ends = {"first_id": page[0].id if page else None, "last_id": page[-1].id if page else None}
    return {"object": "list", "data": page, "has_more": len(videos) > len(page)} | ends


@router.add("GET", "/v1/videos/{video_id}", covers_all=True)
async def retrieve(call: Call) -> Video:
    """Get a video's status."""
    return _find(call).video


@router.add("DELETE", "/v1/videos/{video_id}", covers_all=True)
async def delete(call: Call) -> Any:
    """Cancel or delete a video."""
    id = _find(call).video.id
    if unfinished := call.service.jobs.pop(id, None):
        unfinished[1].cancel()
    else:
        call.service.store.discard(call.owner, id)
    return {"id": id, "object": "video.deleted", "deleted": True}


@router.add("GET", "/v1/videos/{video_id}/content", covers_all=True, gives=(_MP4,))
async def download(call: Call, query: Download) -> Response:
    """Download a video."""
    job = _find(call)
    check_supported("variant", query.variant, ["video"])
    if job.video.status != "completed":
        why = job.video.error.message if job.video.error else "poll until it is completed"
        message = f"the video is {job.video.status}: {why}"
        raise APIError(409, "video_not_ready", message, headers=NO_RETRY)
    return Response(job.content, media_type=_MP4)
