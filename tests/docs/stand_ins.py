"""Small models and the CPU, in place of the large models and the GPUs that the manual names."""

import copy
import json
from dataclasses import replace

from omnistage.orchestrator.config.loading import parse_yaml, read_source
from tests.support import PAINTER, SMOL

STAND_INS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("./llava", {"max_tokens": 4}),
    "Qwen/Qwen2.5-0.5B-Instruct": (SMOL, {"max_tokens": 4}),
    "stabilityai/sd-turbo": (str(PAINTER), {"height": 64, "width": 64, "max_sequence_length": 8}),
}


def with_stand_ins(data):
    data = copy.deepcopy(data)
    for stage in data["stages"].values():
        if stage.get("model") in STAND_INS:
            stage["model"], defaults = STAND_INS[stage["model"]]
            stage["defaults"] = stage.get("defaults", {}) | defaults
            for option in ("devices", "dtype", "variant"):
                stage.pop(option, None)
            if "device" in stage:
                stage["device"] = "cpu"
    return data


def saved(example):
    """Return the text of a page's file, with stand-ins if it is a config that needs them."""
    if example.kind != "yaml" or not any(model in example.text for model in STAND_INS):
        return example.text
    return json.dumps(with_stand_ins(parse_yaml(example.text)))


def made_quick(description):
    """Read a config as `read_source` does, and make its models small and quick to start."""
    source = read_source(description)
    data = with_stand_ins(source.data)
    for stage in data["stages"].values():
        if "model" in stage and "parallel" not in stage:
            stage["inline"] = True
        if stage["type"] == "diffusion":
            stage["max_batch_size"] = 1  # or its warm-up would take seconds to try out batches
    return replace(source, data=data)
