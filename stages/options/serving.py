"""The options under a config's `serve`."""

import os
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from msgspec import Meta, Struct, structs

from ...transport.errors import ConfigError
from .common import Count, Seconds, Size, size_in_bytes


class Route(Struct, frozen=True, forbid_unknown_fields=True):
    """Overrides how a family of routes is mapped onto the graph."""

    stage: str | None = None
    """The stage that gets the route's fields."""
    output: str | None = None
    """The answer, as a [source](pipelines.md#inputs). It must follow from `stage`."""
    revised_prompt: str | None = None
    """The source of that field of the answer, for `images` and `videos`."""
    fields: dict[str, str] = {}
    """Maps a field's name to `request.INPUT` or `STAGE.PARAMETER`."""


class Routes(Struct, frozen=True, forbid_unknown_fields=True):
    """Each family of OpenAI routes. True finds its stage automatically; false turns it off."""

    chat: Route | bool = True
    """`/v1/chat/completions`, `/v1/responses` and `/v1/completions`."""
    images: Route | bool = True
    """`/v1/images/generations` and `/v1/images/edits`."""
    videos: Route | bool = True
    """`/v1/videos` and the routes under it."""
    speech: Route | bool = True
    """`/v1/audio/speech`."""
    transcriptions: Route | bool = True
    """`/v1/audio/transcriptions`."""
    embeddings: Route | bool = True
    """`/v1/embeddings`."""
    rerank: Route | bool = True
    """`/v1/rerank` and `/v2/rerank`."""
    realtime: bool = True
    """`/v1/realtime`, which uses the stages of `chat`, `transcriptions` and `speech`."""


class ServeOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """The HTTP server's routes, limits and permissions."""

    model: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    """The name that clients ask for. Each stage's `model` is accepted too. Default: the config
    file's stem, or the model's id."""
    routes: Routes = Routes()
    """Maps OpenAI's routes onto stages, or turns them off."""
    max_body: Size = "64MiB"
    """The most in a body, and separately in all that its URLs hold."""
    max_values: Count = 2**20
    """The most JSON values in a body. An `$array` counts as one."""
    max_pixels: Count = 4096 * 4096
    """The largest picture or frame to make, and the largest picture to edit."""
    max_input_pixels: Count = 2**27
    """The most in all the pictures that one request brings."""
    max_steps: Count = 1000
    """Bounds any parameter whose name ends in `steps`, and `sigmas`."""
    max_n: Count = 16
    """The most choices, outputs of a diffusion stage, beams, or sequences to return."""
    max_inputs: Count = 4096
    """The most texts and pictures to embed, or documents to rerank, in one call."""
    max_frames: Count = 1024
    """The most frames in a video."""
    max_audio_seconds: Seconds = 3600
    """Bounds all the sound that one request brings, and a clip's requested length."""
    max_stored: Size = "1GiB"
    """Memory for finished videos, and for pictures answered as URLs. The API key that holds most
    loses its oldest first."""
    max_stored_responses: Size = "256MiB"
    """The same for the conversations that `/v1/responses` keeps for `previous_response_id`."""
    keep_seconds: Seconds = 3600
    """How long those videos, pictures and responses are kept. A restart loses them."""
    allow_media_from: list[str] = []
    """URLs or folders from under which a request may name pictures and sounds, the latter as
    `file:///…`. A fetch has 30 s and follows no redirect; a link cannot lead out of a folder."""
    allow_paths_in: list[str] = []
    """Arguments, each as `STAGE.NAME`, in which a request may put any text, even a path, URL or
    import. An `openai` stage's `extra_body` needs this too."""
    allow_origins: list[str] = []
    """Origins whose web pages may call the server by CORS, such as `https://app.example.com`."""

    def resolved(self, folder: Path) -> Self:
        for origin in self.allow_origins:
            if not is_http_url(origin) or urlsplit(origin).path:
                raise ConfigError(f"allow_origins: {origin!r} is not http(s)://HOST[:PORT]")
        return structs.replace(
            self,
            max_body=size_in_bytes("max_body", self.max_body),
            max_stored=size_in_bytes("max_stored", self.max_stored),
            max_stored_responses=size_in_bytes("max_stored_responses", self.max_stored_responses),
            allow_media_from=[_media_source(each, folder) for each in self.allow_media_from],
        )


def _media_source(source: str, folder: Path) -> str:
    """Check an entry of `allow_media_from`, and make a folder's path absolute."""
    if is_http_url(source):
        return source
    if not source or not os.path.isdir(path := folder / os.path.expanduser(source)):
        raise ConfigError(f"allow_media_from: {source!r} is neither an http(s) URL nor a folder")
    return str(path.resolve())


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
