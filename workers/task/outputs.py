"""Says what a task makes, and picks the named output fields from a pipeline's result."""

from typing import Any

from ...transport.values.audio import Audio

MAKES = {"automatic-speech-recognition": "transcript", "text-to-audio": "audio"}


def output_fields(value: Any) -> dict[str, Any]:
    """Pick the fields of `TaskOutput` from a pipeline's only result, or from its best."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = max(value, key=lambda each: each.get("score") or 0)
    if not isinstance(value, dict):
        return {}
    picked: dict[str, Any] = {}
    for name in ("text", "generated_text", "answer"):
        if isinstance(text := value.get(name), str):
            picked["text"] = text.strip()
    if "sequence" in value and "labels" in value:
        value = {"label": value["labels"][0], "score": value["scores"][0]}
    if isinstance(score := value.get("score"), float) and (picked or "label" in value):
        picked |= {"label": value.get("label"), "score": score}
    if isinstance(rate := value.get("sampling_rate"), int):
        picked["audio"] = Audio(value["audio"], rate)
    if "images" in value:  # They are moved, or `omnistage run` would save each twice.
        picked["images"] = value.pop("images")
    if "finish_reason" in value:
        picked["finish_reason"] = value["finish_reason"]
    return picked


def take_warnings(value: Any) -> list[str]:
    """Remove and return the warnings that one of our own pipelines put in its result."""
    return [*value.pop("warnings", ())] if isinstance(value, dict) else []
