"""`omnistage download` fills an empty cache, from which the pipeline then runs offline."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig

from tests.families import FAMILIES, parts
from tests.support import function, lora_files
from tests.support.diffusion import saved_family
from tests.support.text_models import tiny, words

IP_SOURCE = "pretrained_model_name_or_path_or_dict"
system = pytest.mark.system


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folders ROOT/acme/NAME@REVISION in the hub's protocol."""

    def do_GET(self):
        match unquote(urlsplit(self.path).path).strip("/").split("/"):
            case ["api", "models", owner, name, *rest]:
                kind, revision, *path = rest or ["revision", "main"]
            case [owner, name, "resolve", revision, *path]:
                kind = "file"
            case _:
                return self.answer(404)
        for folder in (self.server.root / owner).glob(f"{name}@*"):
            commit = hashlib.sha1(folder.name.encode()).hexdigest()
            if revision in (commit, folder.name.partition("@")[2]):
                return self.describe(f"{owner}/{name}", folder, commit, kind, path)
        self.answer(404, headers={"x-error-code": "RepoNotFound"})

    do_HEAD = do_GET

    def describe(self, id, folder, commit, kind, path):
        files = {
            str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()
        }
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "file" and (name := "/".join(path)) in files:
            self.answer(200, files[name], {"x-repo-commit": commit, "etag": f'"{tags[name]}"'})
        elif kind == "file":
            self.answer(404, headers={"x-repo-commit": commit, "x-error-code": "EntryNotFound"})
        elif kind == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files
            ]
            self.answer(200, json.dumps(tree).encode())
        else:
            info = {"id": id, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"content-length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


class Machines:
    """Runs the command on an online machine, and on one that has only a copy of its cache."""

    def __init__(self, path):
        self.path, self.online = path, {"HF_HOME": str(path / "online"), "HF_HUB_OFFLINE": "0"}

    def configure(self, **stages):
        (self.path / "p.yaml").write_text(json.dumps({"stages": stages}, default=str))

    def run(self, env, *arguments, status=0):
        command = [sys.executable, "-m", "omnistage", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=self.path, env=os.environ | env, **pipes)
        assert done.returncode == status, done.stdout
        return done.stdout

    def download(self, *arguments, status=0):
        return self.run(self.online, "download", *arguments, status=status)

    def offline(self, *arguments):
        if not (home := self.path / "offline").exists():
            shutil.copytree(self.path / "online/hub", home / "hub", symlinks=True)
        return self.run({"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}, *arguments)

    def cached(self):
        """Return each file's repository and name, as in `acme--sd/unet/config.json`."""
        files = (self.path / "online/hub").glob("models--*/snapshots/*/**/*")
        paths = (f.relative_to(self.path / "online/hub").parts for f in files if f.is_file())
        return {"/".join([path[0].removeprefix("models--"), *path[3:]]) for path in paths}

    def repository(self, name, revision="main"):
        (folder := self.path / "hub/acme" / f"{name}@{revision}").mkdir(parents=True)
        return folder


@pytest.fixture
def machines(tmp_path):
    return Machines(tmp_path)


@pytest.fixture
def hub(machines):
    """Machines whose hub is on loopback, and has the folders of `repository`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as web:
        web.root = machines.path / "hub"
        machines.online["HF_ENDPOINT"] = f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        yield machines
        web.shutdown()


@system
@pytest.mark.timeout(900)
def test_real_models_and_a_functions_voice_run_offline(machines):
    embedder = "sentence-transformers/all-MiniLM-L6-v2"
    assert "openai/whisper-tiny@main at " in machines.download("voice_chat", embedder)
    weights = {name for name in machines.cached() if name.endswith((".bin", ".onnx", ".h5"))}
    assert weights == {"rhasspy--piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"}
    machines.offline("run", "voice_chat", "What is the capital of France?", "--out", "spoken")
    assert "Paris" in (machines.path / "spoken/manifest.jsonl").read_text()
    assert [*(machines.path / "spoken").rglob("*.wav")]
    assert "model: batched" in machines.offline("check", embedder, "--run", "a text")


@system
def test_a_revision_and_an_adapter_are_fetched_for_a_stage_that_needs_gpus(hub):
    for revision in ("main", "v2"):
        for part in (tiny(), words()):
            part.save_pretrained(hub.path / "hub/acme" / f"writer@{revision}")
    (hub.path / "hub/acme/writer@v2/pytorch_model.bin").write_text("an older format")
    adapter = get_peft_model(tiny(), LoraConfig(target_modules=["q_proj"]))
    adapter.save_pretrained(hub.repository("style"))
    writer = {"type": "text", "model": "acme/writer", "revision": "v2", "lora_path": "acme/style"}
    hub.configure(w=writer | {"defaults": {"max_tokens": 2}, "env": {"HF_HUB_OFFLINE": 1}})
    needs_gpus = ["w.device=cuda", "w.quantization=int4", "w.devices=7", "w.cuda_graphs=true"]
    needs_gpus += ["w.load_kwargs.attn_implementation=flash_attention_2"]
    hub.download("p.yaml", *(f"--set={setting}" for setting in needs_gpus))
    assert "acme--writer/pytorch_model.bin" not in hub.cached()
    assert len([*hub.path.glob("online/hub/models--acme--writer/snapshots/*")]) == 1
    assert "w: packed" in hub.offline("check", "p.yaml", "--run", "w3 w4")


def save_ip_adapter(folder):
    unet, width = FAMILIES["sd"].build().unet, parts.WIDTH
    shapes = {"proj.weight": (4 * width, width), "proj.bias": (4 * width,)}
    shapes |= {"norm.weight": (width,), "norm.bias": (width,)}
    shapes = {f"image_proj.{key}": shape for key, shape in shapes.items()}
    for index, name in enumerate(name for name in unet.attn_processors if "attn2" in name):
        size = unet.get_submodule(name.removesuffix(".processor")).inner_dim
        shapes |= {f"ip_adapter.{2 * index + 1}.to_{x}_ip.weight": (size, width) for x in "kv"}
    for name in ("wanted", "other"):
        save_file({k: torch.randn(v) for k, v in shapes.items()}, folder / f"{name}.safetensors")
    parts.image_encoder().save_pretrained(folder / "image_encoder")


@system
def test_components_addons_and_a_single_files_configs_are_fetched_and_nothing_else(hub):
    sd, unet = Path(saved_family("sd")), "unet/diffusion_pytorch_model.safetensors"
    for name in ("sd", "configs"):
        shutil.copytree(sd, hub.repository(name), dirs_exist_ok=True)
    shutil.copytree(sd / "vae", hub.repository("vae", "fixed"), dirs_exist_ok=True)
    save_ip_adapter(hub.repository("ip"))
    save_file({"<cat>": torch.randn(2, parts.WIDTH)}, hub.repository("cat") / "cat.safetensors")
    layers = lora_files.shapes(FAMILIES["sd"].build().unet, prefix="unet.")
    lora_files.write(hub.repository("ink") / "ink.safetensors", lora_files.pairs(layers))
    common = {"type": "diffusion", "defaults": FAMILIES["sd"].defaults, "max_batch_size": 1}
    vae = {"model": "acme/vae", "load_kwargs": {"revision": "fixed"}}
    cat = {"pretrained_model_name_or_path": "acme/cat", "weight_name": "cat.safetensors"}
    addons = {"ip_adapter": {IP_SOURCE: "acme/ip", "weight_name": "wanted.safetensors"}}
    addons |= {"textual_inversion": cat, "lora_path": "acme/ink"}
    single = {"model": sd / unet, "load_kwargs": {"config": "acme/configs"}}
    hub.configure(
        whole=common | {"model": "acme/sd", "components": {"vae": vae}, **addons},
        single=common | single | {"components": {"vae": vae, "text_encoder": {}}},
    )
    hub.download("p.yaml", "--set", "whole.offload=model", "--set", "whole.quantization.unet=fp8")
    assert {name for name in hub.cached() if name.endswith(".safetensors")} == {
        f"acme--sd/{unet}",
        "acme--sd/text_encoder/model.safetensors",
        "acme--vae/diffusion_pytorch_model.safetensors",
        "acme--ip/wanted.safetensors",
        "acme--ip/image_encoder/model.safetensors",
        "acme--cat/cat.safetensors",
        "acme--ink/ink.safetensors",
        "acme--configs/text_encoder/model.safetensors",
    }
    hub.offline("run", "p.yaml", "dawn <cat>", "--out", "out")
    assert len([*(hub.path / "out").rglob("*.png")]) == 2


@system
def test_a_model_far_larger_than_the_memory_that_is_used_is_fetched(hub):
    """The config is of a quantized model with 70 billion weights. The file holds a tiny one's."""
    for part in (tiny(), words()):
        part.save_pretrained(folder := hub.path / "hub/acme/large@main")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = AutoConfig.for_model("llama", **sizes, quantization_config={"quant_method": "awq"})
    config.save_pretrained(folder)
    hub.configure(w={"type": "text", "model": "acme/large", "parallel": {"tensor": 8}})
    # On Linux, a child's peak memory starts from its parent's, so a small process goes between.
    between = "import resource as r, subprocess, sys; subprocess.check_call(sys.argv[1:]); "
    between += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", between, sys.executable, "-m", "omnistage", "download"]
    said = subprocess.check_output([*command, "p.yaml"], cwd=hub.path, env=os.environ | hub.online)
    assert int(said.split()[-1]) < 2 * 2**20  # In KiB.
    assert "acme--large/model.safetensors" in hub.cached()


def test_a_failed_stage_is_named_and_the_others_are_still_fetched(hub):
    (hub.repository("words") / "list.txt").write_text("a word")
    source = "import huggingface_hub\nclass F:\n    def __init__(self, repository):\n"
    source += "        huggingface_hub.hf_hub_download(repository, 'list.txt')\n"
    (hub.path / "steps.py").write_text(f"{source}    def __call__(self): ...\n")
    own = {"type": "function", "call": "./steps.py:F"}
    hub.configure(
        bad=own | {"init_kwargs": {"repository": "acme/absent"}},
        good=own | {"init_kwargs": {"repository": "acme/words"}},
        far=function("echo", address="tcp://127.0.0.1:1"),
        remote={"type": "openai", "base_url": "http://127.0.0.1:1/v1"},
    )
    printed = hub.download("p.yaml", status=1)
    for line in ("bad: failed: RepositoryNotFound", "good: done", "far: skipped", "remote: done"):
        assert line in printed
    assert printed.endswith("not complete; it failed for bad\n")
    assert hub.cached() == {"acme--words/list.txt"}
