"""Loads a model's processor. Without torchvision, it still takes everything but video."""

from typing import Any

import transformers

_ABSENT = "absent"  # Stands in for the video processor.


def load_processor(source: str, hub: dict[str, Any]) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(source, **hub)
    except ImportError as error:
        if "VideoProcessor requires the Torchvision" not in str(error):
            raise
    config = transformers.AutoConfig.from_pretrained(source, **hub)
    stock = transformers.PROCESSOR_MAPPING[type(config)]
    members = {"check_argument_for_proper_class": lambda *_: None}
    lenient: Any = type(stock.__name__, (stock,), members)
    return lenient.from_pretrained(source, video_processor=_ABSENT, **hub)


def video_refusal(processor: Any) -> str:
    """Return why a processor that has a video part cannot use it, or "" if it can."""
    is_absent = getattr(processor, "video_processor", None) == _ABSENT
    return "its processor needs torchvision: pip install torchvision" * is_absent
