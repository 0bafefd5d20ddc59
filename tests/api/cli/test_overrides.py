"""How `--set` changes a config."""

import os

import pytest

from omnistage import ConfigError
from omnistage.cli.overrides import overridden, read_all
from omnistage.orchestrator.config.loading import read_source
from omnistage.orchestrator.config.schema import load_config


def test_set_reaches_the_servers_options():
    assert load_config(overridden(read_source("quickstart"), ["serve.max_n=4"])).serve.max_n == 4


def test_set_reaches_the_options_of_every_whole_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ["result_cache=2027", "result_cache_size=2MB", "rag:max_active=3"]
    configs = [load_config(source) for source in read_all(["quickstart", "rag"], settings)]
    caches = {(each.result_cache, each.result_cache_size) for each in configs}
    assert caches == {(tmp_path / "2027", 2_000_000)}
    assert [each.max_active == 3 for each in configs] == [False, True]


def test_set_reads_values_as_they_were_meant():
    settings = ["writer.system=Note: 5 # {x}", "writer.defaults.top_p=1e-1", "writer.optional=true"]
    settings += ["writer.defaults.choices=[a, b]", "writer.device=cuda:1", "painter.model=./m"]
    stages = overridden(read_source("quickstart"), settings).data["stages"]
    writer = stages["writer"]
    assert (writer["system"], writer["optional"], writer["device"]) == (
        "Note: 5 # {x}",
        True,
        "cuda:1",
    )
    assert writer["defaults"] == {
        "raw": True,
        "temperature": 0,
        "top_p": 0.1,
        "choices": ["a", "b"],
    }
    assert stages["painter"]["model"] == os.path.abspath("m")


def test_set_finds_an_adapter_and_an_extension_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "500").mkdir()
    (tmp_path / "own.py").touch()
    settings = ["painter.lora_path=500", "painter.worker_extension=own.py:Own"]
    painter = overridden(read_source("quickstart"), settings).data["stages"]["painter"]
    assert painter["lora_path"] == str(tmp_path / "500")
    assert painter["worker_extension"] == f"{tmp_path / 'own.py'}:Own"


def test_with_several_configs_a_setting_goes_to_each_that_has_its_stage_or_to_one_by_name():
    settings = ["writer.threads=1", "painter.threads=2", "serve.max_n=3", "rag:serve.model=notes"]
    quick, rag = map(load_config, read_all(["quickstart", "rag"], settings))
    assert [each.stages["writer"].threads for each in (quick, rag)] == [1, 1]
    assert quick.stages["painter"].threads == 2 and "painter" not in rag.stages
    served = [(each.serve.max_n, each.serve.model) for each in (quick, rag)]
    assert served == [(3, None), (3, "notes")]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("paint.threads=1", "a STAGE among answer, caption"),
        ("other:writer.threads=1", "a NAME among quickstart, rag"),
        ("rag:painter.threads=1", "unknown stage 'painter'"),
    ],
)
def test_a_setting_that_fits_none_of_several_configs_is_refused(setting, message):
    with pytest.raises(ConfigError, match=message):
        read_all(["quickstart", "rag"], [setting])
