"""The options under a config's `serve`."""

import os
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from msgspec import Meta, Struct, structs

from ..transport.errors import ConfigError
from .options import Count, Seconds, Size, size_in_bytes


class Route(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a route differs from what the graph suggests."""

    stage: str | None = None  # that gets its fields
    output: str | None = None  # a source, as in an edge
    revised_prompt: str | None = None
    fields: dict[str, str] = {}  # from a field to request.INPUT or STAGE.PARAMETER


class Routes(Struct, frozen=True, forbid_unknown_fields=True):
    chat: Route | bool = True
    images: Route | bool = True
    videos: Route | bool = True
    speech: Route | bool = True
    transcriptions: Route | bool = True


class ServeOptions(Struct, frozen=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    routes: Routes = Routes()
    max_body: Size = "64MiB"
    max_pixels: Count = 4096 * 4096
    max_input_pixels: Count = 2**27
    max_steps: Count = 1000
    max_n: Count = 16
    max_frames: Count = 1024
    max_audio_seconds: Seconds = 3600
    max_stored: Size = "1GiB"
    keep_seconds: Seconds = 3600
    allow_media_from: list[str] = []
    allow_paths_in: list[str] = []
    allow_origins: list[str] = []

    def resolved(self, folder: Path) -> Self:
        for origin in self.allow_origins:
            if not _is_url(origin) or urlsplit(origin).path:
                raise ConfigError(f"allow_origins: {origin!r} is not http(s)://HOST[:PORT]")
        return structs.replace(
            self,
            max_body=size_in_bytes("max_body", self.max_body),
            max_stored=size_in_bytes("max_stored", self.max_stored),
            allow_media_from=[_place(each, folder) for each in self.allow_media_from],
        )


def _place(place: str, folder: Path) -> str:
    if _is_url(place):
        return place
    if not place or not os.path.isdir(path := folder / os.path.expanduser(place)):
        raise ConfigError(f"allow_media_from: {place!r} is no http(s) URL, and no folder")
    return str(path.resolve())


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
