"""Finds the inputs through which a language model's answer reaches a voice, and cleans them."""

from collections.abc import Mapping

from ..config.graph import Graph
from .markup import strip_markup
from .nodes import StageView, Values


def spoken_inputs(graph: Graph, stage: str, stages: Mapping[str, StageView]) -> list[str]:
    """Return the inputs of a stage that have `strip_markup`, by the config or by default."""
    view, found = stages[stage], []
    is_voice = view.ready.makes == "audio" and not view.options.makes_media
    for name, (references, edge) in (graph.wiring[stage] or {}).items():
        strips = edge.strip_markup
        # A transform may need the markup, and a token holds only a part of a mark.
        if strips is None and is_voice and not edge.transform and edge.stream != "token":
            sources = graph.needed_for(each.origin for each in references) & stages.keys()
            is_text = name == (view.signature.text_argument or name)
            strips = is_text and any(_is_language_model(stages[each]) for each in sources)
        if strips:
            found.append(name)
    return found


def strip_inputs(name: str, calls: list[Values]) -> None:
    """Remove the markup from one input of each call. A voice may refuse an empty text."""
    for inputs in calls:
        if isinstance(text := inputs.get(name), str):
            inputs[name] = strip_markup(text) or (text and ".")


def _is_language_model(view: StageView) -> bool:
    return view.options.makes_text or "generation_mode" in view.ready.schemas
