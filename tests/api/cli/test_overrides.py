"""How `--set` changes a config."""

import os

from omnistage.cli.overrides import overridden
from omnistage.orchestrator.config.loading import read_source
from omnistage.orchestrator.config.schema import load_config


def test_set_reaches_the_servers_options():
    assert load_config(overridden(read_source("quickstart"), ["serve.max_n=4"])).serve.max_n == 4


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
