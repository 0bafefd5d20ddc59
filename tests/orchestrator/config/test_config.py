"""A config means what it looks like, and a mistake in it is refused with its file and key."""

import pytest

from omnistage import ConfigError, Orchestrator
from omnistage.orchestrator.config.schema import load_config
from tests.support import PAINTER, one

CLEAN = """\
stages:
  writer:
    type: text
    model: some/model
    system: Écris.
    step_timeout: 1e-3
    kv_cache_memory: 1.5 GiB
    dtype: ~
    defaults: {max_tokens: 32, choices: [yes, no]}
  painter:
    type: diffusion
    model: ./folder
    inputs: {prompt: [writer.text, request.prompt]}
    defaults:
  count:
    type: function
    call: steps.py:count
    inputs: {text: request.prompt}
outputs: [painter]
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "steps.py").touch()

    def load(text, encoding="utf-8"):
        (tmp_path / "pipeline.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "pipeline.yaml")

    return load


def test_values_mean_what_they_look_like_and_paths_start_at_the_file(load, tmp_path):
    writer, painter, count = load(CLEAN).stages.values()
    assert (writer.step_timeout, writer.kv_cache_memory, writer.dtype) == (0.001, 3 * 2**29, None)
    assert (writer.model, writer.defaults["choices"]) == ("some/model", ["yes", "no"])
    assert painter.model == str(tmp_path.resolve() / "folder")
    assert count.call == f"{tmp_path.resolve() / 'steps.py'}:count"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(load, encoding):
    assert load(CLEAN.replace("\n", "\r\n"), encoding).stages == load(CLEAN).stages


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("system:", "sytem:", "stages.writer.sytem: unknown key 'sytem'; did you mean 'system'?"),
        ("outputs:", "output:", "did you mean 'outputs'?"),
        ("dtype: ~", "dtype: bf16", "stages.writer.dtype: unknown dtype 'bf16'; did you mean 'bf"),
        ("dtype: ~", "device: gpu", "stages.writer.device: unknown device 'gpu'"),
        (
            "dtype: ~",
            "temperature: 1",
            "writer.temperature: not an option of a text stage; it belongs under",
        ),
        ("dtype: ~", "warmup: x", "belongs in a stage of type diffusion"),
        ("dtype: ~", "replicas: 0", "stages.writer.replicas: expected `int` >= 1"),
        ("dtype: ~", "template: '{a.b}'", "stages.writer.template: a field is"),
        ("dtype: ~", "type: text", 'line 8: found duplicate key "type"'),
        ("outputs: [painter]", "  outputs: [painter]", "`outputs` belongs at the top level"),
        ("outputs: [painter]", "retries: 1", "retries: belongs in a stage"),
        ("[painter]", "[paintr]", "outputs: unknown stage 'paintr'; did you mean 'painter'?"),
        ("type: text", "type: txt", "stages.writer.type: unknown type 'txt'; did you mean 'text'?"),
        ("    model: some/model\n", "", "stages.writer: missing `model`"),
        ("./folder", "./nowhere", "stages.painter.model: './nowhere' is not a hub id"),
        ("steps.py:count", "gone.py:count", "stages.count.call: there is no file"),
        ("steps.py:count", "steps.py", "stages.count.call: 'steps.py' is not"),
        ("1.5 GiB", "lots", "stages.writer.kv_cache_memory: 'lots' is not a size"),
        (
            "max_tokens",
            "max_token",
            "stages.writer.defaults: unknown argument 'max_token'; did you",
        ),
        ("max_tokens: 32", "top_p: 2", "stages.writer.defaults: top_p: expected `float` <= 1"),
        ("    defaults:\n", "    defaults: {n: 0}\n", "stages.painter.defaults: n: expected"),
        ("writer.text", "writer.txt", "stages.painter.inputs.prompt: writer.txt: unknown output"),
        ("writer.text", "writr.text", "did you mean 'writer'?"),
        ("writer.text", "writer", "is not a source such as"),
        ("dtype: ~", "inputs: {prompt: painter.seeds}", "cycle: "),
        ("  count:", "  request:", "cannot name a stage"),
        ("  count:", "\tcount:", "line 15"),
        (CLEAN, "", "expected a mapping"),
        (CLEAN, "stages: {}", "there are none"),
        (CLEAN, "- " * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_refused_with_its_file_and_place(load, old, new, told):
    with pytest.raises(ConfigError, match=r"pipeline\.yaml") as caught:
        load(CLEAN.replace(old, new))
    assert told in str(caught.value)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (PAINTER, "diffusion"),
        ("google/ddpm-cifar10-32", "diffusion"),
        ("openai-community/gpt2", "text"),
    ],
)
def test_a_model_serves_as_a_one_stage_pipeline(model, kind):
    assert load_config(model).stages["model"].type == kind


def test_a_missing_file_and_a_misspelt_name_are_named():
    with pytest.raises(ConfigError, match=r"gone\.yaml: no such file"):
        load_config("gone.yaml")
    with pytest.raises(ConfigError, match="did you mean 'quickstart'"):
        load_config("quikstart")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"per_replica": [{"devcies": 0}]}, r"f.per_replica\[0\].devcies: .*mean 'devices'"),
        ({"per_replica": [{}, {"device": 0}]}, r"f.per_replica\[1\].device: .*use `devices`"),
        ({"per_replica": [{"devices": -1}]}, r"f.per_replica\[0\].devices: expected `int` >= 0"),
        ({"replicas": [{"devices": 0}]}, "f.replicas: .*`per_replica`"),
        ({"env": {"A=B": 1}}, "f.env: 'A=B' cannot be set"),
        ({"max_payload": "lots"}, "f.max_payload: 'lots' is not a size"),
        ({"max_payload": 10}, "f.max_payload: expected at least 64KiB"),
        ({"batch_key": "a:b"}, "f.batch_key: has no effect"),
        ({"drain_timeout": 1}, "f.drain_timeout: .*belongs at the top level"),
    ],
)
def test_a_mistake_in_placement_or_limits_is_refused(options, told):
    with pytest.raises(ConfigError, match=told):
        Orchestrator(one("echo", **options))
