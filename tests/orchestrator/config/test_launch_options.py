"""The options that put a stage on another machine, and the keys that go with them."""

import pytest

from omnistage import ConfigError, SyncOrchestrator
from omnistage.orchestrator.config.schema import load_config
from omnistage.stages.options.launch import key_for
from tests.support import function


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"address": "http://box:80"}, "address: 'http://box:80' is not tcp://HOST:PORT"),
        ({"address": "tcp://box:70000"}, "is not tcp://HOST:PORT"),
        ({"address": "tcp://box:0"}, "address: .* names no one host and port"),
        ({"address": "tcp://box:1", "replicas": 2}, "each needs an `address` of its own"),
        ({"address": ["tcp://box:1"] * 2}, "each needs an `address` of its own"),
        ({"address": "tcp://box:1", "inline": True}, "inline: cannot go with"),
        ({"address": "tcp://box:1", "launcher": "ray"}, "takes no `launcher`"),
        ({"key_file": "key"}, "key_file: has no effect without `address`"),
        ({"connect_timeout": 5}, "connect_timeout: has no effect without"),
        ({"resources": {"cpus": 1}}, "resources: has no effect without `launcher: ray`"),
        ({"launcher": "rey"}, "did you mean 'ray'"),
        ({"launcher": "ray", "devices": 0}, "devices: Ray picks the devices"),
        ({"launcher": "ray", "resources": {"gpu": 1}}, "did you mean 'gpus'"),
        ({"launcher": "ray", "resources": {"gpus": 1.5}}, "resources.gpus: expected a whole"),
        ({"launcher": "ray", "resources": {"memory": "lots"}}, "resources.memory: 'lots' is not"),
    ],
)
def test_options_that_cannot_work_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config({"stages": {"f": function("echo", **options)}})


def test_only_loopback_gets_a_generated_key_and_a_key_is_long(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    hosts = ("127.0.0.1", "127.8.0.1", "localhost", "[::1]")
    [key] = {key_for(f"tcp://{host}:1", None) for host in hosts}
    [file] = (tmp_path / "omnistage").iterdir()
    assert (file.read_text().strip(), file.stat().st_mode & 0o777) == (key, 0o600)
    file.chmod(0o644)
    with pytest.raises(ConfigError, match="other users can read"):
        key_for("tcp://127.0.0.1:1", None)
    for host in ("0.0.0.0", "*", "192.0.2.1", "localhost.example", "[::]"):
        with pytest.raises(ConfigError, match="is not loopback"):
            key_for(f"tcp://{host}:1", None)
    monkeypatch.setenv("OMNISTAGE_STAGE_KEY", "")
    with pytest.raises(ConfigError, match="has under 32 characters"):
        key_for("tcp://127.0.0.1:1", None)


def test_another_packages_option_named_address_keeps_its_meaning():
    stage = {"type": "tests.support.extensions:PostOptions", "address": "1 Harbour Road"}
    stage["inline"] = True
    with SyncOrchestrator({"stages": {"f": stage}}) as omni:
        assert omni.generate({"numbers": [1, 2]})["f"].total == 3
