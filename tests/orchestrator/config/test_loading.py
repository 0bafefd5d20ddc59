"""The files of a model that stands in for a config tell its stage's type."""

import json

import pytest

from omnistage.orchestrator.config.schema import load_config

HEAD = {"architectures": ["BertForSequenceClassification"], "pad_token_id": 0}
CAUSAL = {"config": {"architectures": ["Qwen3ForCausalLM"]}, "modules": []}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"modules": []}, "embedding"),
        (CAUSAL | {"config_sentence_transformers": {"prompts": {}}}, "embedding"),
        (CAUSAL | {"config_sentence_transformers": {"model_type": "CrossEncoder"}}, "rerank"),
        (CAUSAL | {"config_sentence_transformers": {"model_type": "SparseEncoder"}}, "text"),
        ({"config": HEAD | {"id2label": {"0": "LABEL_0"}}}, "rerank"),
        ({"config": HEAD | {"id2label": {"0": "sad", "1": "glad"}}}, "task"),
        ({"config": {"architectures": ["SiglipModel"]}}, "task"),
    ],
)
def test_a_models_files_tell_its_type(tmp_path, files, kind):
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert load_config(tmp_path).stages["model"].type == kind
