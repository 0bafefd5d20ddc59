"""Gives each request its own IP-Adapter scale, which diffusers keeps on the shared denoiser."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

from ...transport.errors import InvalidRequest
from ..nested import leaves
from .layout import row_scales
from .merge import Call

SCALE = "ip_adapter_scale"
SCALES = "each processor's scale"  # Its key among a run's arguments, which no pipeline has.
_IMAGE = "ip_adapter_image"
_INPUTS = (_IMAGE, "ip_adapter_image_embeds", "ip_adapter_embeds")


class IpAdapters:
    """The IP-Adapters that a pipeline has loaded, which may be none."""

    def __init__(self, pipe: Any, processors: list[Any]) -> None:
        self._pipe = pipe
        self.processors = [each for each in processors if hasattr(each, "to_k_ip")]

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return what a request's arguments gain: a scale for each processor, and maybe an image.

        A request with no image gets a blank one at scale 0. Its result is then that of the model
        without an adapter, and it can share a forward with the requests that have an image."""
        inputs = [name for name in _INPUTS if given.get(name) is not None]
        if not self.processors:
            if inputs and hasattr(self._pipe, "load_ip_adapter"):
                raise InvalidRequest(f"{inputs[0]}: this stage has no `ip_adapter`")
            return {}
        if inputs:
            return {SCALES: self._expanded(given.get(SCALE))}
        if getattr(self._pipe, "image_encoder", None) is None:
            raise InvalidRequest(f"{_INPUTS[1]}: is needed, as this stage has no image encoder")
        own, blank = self.processors[0].scale, Image.new("RGB", (64, 64))
        count = len(own) if isinstance(own, list) else 1
        images, zeros = (blank, 0.0) if count == 1 else ([blank] * count, [0.0] * count)
        return {_IMAGE: images, SCALES: self._expanded(zeros)}

    def check_scale(self, given: dict[str, Any], default: Any) -> None:
        """Refuse a scale that has no image to act on, unless it is the stage's `default`."""
        scaled = self.processors and given.get(SCALE) not in (None, default)
        if scaled and all(given.get(name) is None for name in _INPUTS):
            raise InvalidRequest(f"{SCALE}: has no effect without `{_IMAGE}`")

    def _expanded(self, scale: Any) -> list[Any]:
        """Return each processor's scale, as the pipeline's own `set_ip_adapter_scale` sets it."""
        if scale is None:
            return [each.scale for each in self.processors]
        if not all(isinstance(x, int | float) and math.isfinite(x) for x in leaves(scale)):
            raise InvalidRequest(f"{SCALE}: expected finite numbers, got {scale!r:.200}")
        with self._scaled([copy.deepcopy(each.scale) for each in self.processors]):
            try:
                self._pipe.set_ip_adapter_scale(copy.deepcopy(scale))
            except (ValueError, TypeError, LookupError) as error:
                raise InvalidRequest(f"{SCALE}: {error}") from error
            return [each.scale for each in self.processors]

    @contextmanager
    def scope(self, calls: list[Call]) -> Iterator[None]:
        """Give each row of one forward its request's scale."""
        scales = [call.settings[SCALE] or self._expanded(None) for call in calls]
        sizes, by_branch = [call.rows for call in calls], calls[0].model.layout.by_branch
        with self._scaled(row_scales(scales, sizes, by_branch)):
            yield

    @contextmanager
    def _scaled(self, scales: list[Any]) -> Iterator[None]:
        usual = [each.scale for each in self.processors]
        for processor, scale in zip(self.processors, scales, strict=True):
            processor.scale = scale
        try:
            yield
        finally:
            for processor, scale in zip(self.processors, usual, strict=True):
                processor.scale = scale
