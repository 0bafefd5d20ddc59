"""Writes tiny adapters for diffusion models, and paints with them through a stage and as stock."""

import functools
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from omnistage import Request
from omnistage.workers.diffusion import engine
from tests.families import FAMILIES, TOLERANCE, Family, gap, parts, prompt_only
from tests.support import together
from tests.support.diffusion import serve

RANK = 4
VISIBLE = 5  # in `gap`'s units
PEFT = ("lora_A", "lora_B")
KOHYA = ("lora_down", "lora_up")
ATTENTION = r"to_[qkv]$|to_out\.0$"


def shapes(model, pattern=ATTENTION, prefix=""):
    """Return the weight shapes of the linear and convolutional layers that match `pattern`."""
    found = {
        prefix + name: tuple(layer.weight.shape)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and re.search(pattern, name)
    }
    assert found
    return found


def own_shapes(pipe, **patterns):
    """Return `shapes` under diffusers' names, given a pattern for each component."""
    found = [shapes(getattr(pipe, name), own, f"{name}.") for name, own in patterns.items()]
    return {name: shape for each in found for name, shape in each.items()}


def pairs(layers, halves=PEFT, seed=0, rank=RANK, alphas=()):
    """Return LoRA's two matrices for each layer. The layers cycle through the `alphas`."""
    random, tensors = torch.Generator().manual_seed(seed), {}
    for i, (name, (rows, *columns)) in enumerate(layers.items()):
        down = torch.randn(rank, *columns, generator=random)
        up = torch.randn(rows, rank, *[1] * (len(columns) - 1), generator=random)
        tensors[f"{name}.{halves[0]}.weight"] = down * down[0].numel() ** -0.5
        tensors[f"{name}.{halves[1]}.weight"] = up * rank**-0.5
        if alphas:
            tensors[f"{name}.alpha"] = torch.tensor(float(alphas[i % len(alphas)]))
    return tensors


def kronecker(layers):
    """A LoKr's two factors for each layer."""
    random, tensors = torch.Generator().manual_seed(0), {}
    for name, (rows, columns) in layers.items():
        tensors[f"{name}.lokr_w1"] = torch.randn(4, 4, generator=random) / 2
        second = torch.randn(rows // 4, columns // 4, generator=random)
        tensors[f"{name}.lokr_w2"] = second * (columns // 4) ** -0.5
    return tensors


def write(path, tensors, metadata=None):
    if path.suffix == ".safetensors":
        save_file(tensors, path, metadata)
    else:
        torch.save(tensors, path)
    return path


def _flux2():
    text = transformers.Qwen3Config(head_dim=16, **parts._DECODER)
    return {
        "tokenizer": parts._word_tokenizer(),
        "text_encoder": transformers.Qwen3ForCausalLM(text),
        "transformer": diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            joint_attention_dim=parts.WIDTH,
            axes_dims_rope=(4, 4, 4, 4),
            guidance_embeds=False,
            **parts.HEADS,
        ),
        "vae": diffusers.AutoencoderKLFlux2(
            block_out_channels=(8, 8),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            layers_per_block=1,
            latent_channels=4,
            norm_num_groups=2,
        ),
        "scheduler": parts._shifting_flow(),
    }


def _flux(**changes):
    stock = parts.flux()
    transformer = diffusers.FluxTransformer2DModel.from_config(
        stock["transformer"].config, **changes
    )
    return stock | {"transformer": transformer}


_IMAGE = {"height": 16, "width": 16, "max_sequence_length": parts.TEXT_LENGTH}


MODELS = FAMILIES | {
    "flux2": Family(
        "Flux 2",
        "Flux2KleinPipeline",
        _flux2,
        _IMAGE | {"text_encoder_out_layers": [1]},
        prompt_only,
    ),
    # Converters hard-code the width of Flux's single blocks, and of no other layer.
    "flux-double": Family(
        "Flux", "FluxPipeline", lambda: _flux(num_single_layers=0), _IMAGE, prompt_only
    ),
    # It takes a control image only once an adapter has widened its input.
    "flux-control": Family(
        "Flux Control",
        "FluxControlPipeline",
        lambda: _flux(num_single_layers=0),
        _IMAGE,
        prompt_only,
        lambda i: {"control_image": FAMILIES["sd-img2img"].images(i)["image"]},
    ),
}


class Bench:
    """A stage named `p`, its pipeline as `pipe`, and stock pipelines with the same adapters."""

    def __init__(self, family, omni, pipe, prepare):
        self.family, self.omni, self.pipe = family, omni, pipe
        self.files = {}
        self._changes = [prepare]
        self._stock = {}

    def add(self, name, path, **options):
        (added,) = self.omni.add_lora("p", name, path, **options)
        self.files[name] = path, options.get("load_kwargs", {})
        return added

    def listed(self):
        return self.omni.list_loras("p")[0]

    def ask(self, lora, i=1, **params):
        chosen = {} if lora is None else {"lora": lora}
        return self.family.request(i, **{"num_inference_steps": 3} | chosen | params)

    def made(self, result):
        if isinstance(result, Exception):
            raise result
        return getattr(result["p"], self.family.output)[0]

    def paint(self, request):
        return self.made(*together(self.omni, [request]))

    def stock(self, request, lora=None):
        """Return the stock pipeline's picture, with `lora` in place of the request's if given."""
        params = dict(request.params["p"])
        own = params.pop("lora", {})
        lora = own if lora is None else lora
        params.pop("preview_every", None)
        key = tuple((name, self.files[name][0]) for name in lora)
        if key not in self._stock:
            pipe = self._stock[key] = self.family.build()
            for change in self._changes:
                change(pipe)
            for name, path in key:
                place = {"weight_name": path.name} | self.files[name][1]
                pipe.load_lora_weights(path.parent, adapter_name=name, **place)
        if lora:
            self._stock[key].set_adapters(list(lora), list(lora.values()))
        plain = Request(request.inputs, request.seed, {"p": params})
        return self.family.stock(self._stock[key], plain)

    def change_stock(self, change):
        self._changes.append(change)
        self._stock.clear()

    def check(self, *requests, within=TOLERANCE):
        """Submit the requests at once. Each must equal stock, and its adapters must show."""
        results = together(self.omni, requests)
        for request, result in zip(requests, results, strict=True):
            assert gap(self.made(result), self.stock(request)) <= within
            if request.params["p"].get("lora"):
                assert gap(self.made(result), self.stock(request, {})) > VISIBLE
        return [result.stats["p"] for result in results]

    def models(self):
        return {n: c for n, c in self.pipe.components.items() if isinstance(c, torch.nn.Module)}

    def state(self):
        """Return everything about the models that a loader might change."""
        return {
            name: (
                [(path, type(layer)) for path, layer in model.named_modules()],
                {key: weight.numpy().tobytes() for key, weight in model.state_dict().items()},
                [weight.requires_grad for weight in model.parameters()],
                list(getattr(model, "peft_config", ())),
                getattr(getattr(model, "config", {}), "in_channels", None),
            )
            for name, model in self.models().items()
        }


@functools.cache
def saved_model(name):
    """Return a temporary folder with the model, which tests share and must not change."""
    folder = tempfile.TemporaryDirectory()
    MODELS[name].build().save_pretrained(folder.name)
    return folder


@contextmanager
def bench(name, prepare=lambda pipe: None, **options):
    """Start a stage of this family. `prepare` does to a stock pipeline what the `options` do."""
    family, load, pipes = MODELS[name], engine.load_pipe, []
    stage = {"defaults": family.defaults, "rows_per_step": 8, "inline": True} | options
    with mock.patch.object(engine, "load_pipe", lambda *a: pipes.append(load(*a)) or pipes[-1]):
        omni = serve(saved_model(name).name, **stage)
        omni.start()
    try:
        own = Bench(family, omni, pipes[0], prepare)
        if "lora_path" in options:
            own.files["default"] = Path(options["lora_path"]), {}
        yield own
    finally:
        omni.close()
