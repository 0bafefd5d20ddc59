"""A task stage gives the model's true answer, or an error that says why it cannot."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from omnistage import Audio, ConfigError, InvalidRequest, StageError
from omnistage.workers.model.tolerance import Mismatch
from omnistage.workers.task import merge
from omnistage.workers.task.merge import Call, ForwardMerger
from tests.support import together
from tests.support.task import TEXTS, asking, assert_stock, inline
from tests.support.task_models import TEXT, saved


def test_weights_that_would_be_random_are_refused(model):
    with pytest.raises(
        ConfigError, match=r"for fill-mask, the checkpoint lacks .* cls.predictions"
    ):
        inline(model("embedder"), task="fill-mask").start()
    with pytest.raises(ConfigError, match=r"encoder\.layer\.1"):
        inline(model("classifier"), load_kwargs={"num_hidden_layers": 2}).start()


def test_a_missing_pooler_matters_only_to_a_request_for_it(model):
    with inline(model("viewer"), task="image-feature-extraction") as omni:
        image = Image.new("RGB", (32, 32))
        plain, pooled = together(omni, [{"image": image}, {"image": image, "pool": True}])
    assert_stock([plain], "image-feature-extraction", model("viewer"), [image])
    assert isinstance(pooled, InvalidRequest) and "pooler" in str(pooled)


def test_a_nan_or_a_token_that_the_model_lacks_fails_only_its_own_request(tmp_path):
    folder = saved("classifier", tmp_path)
    stock = hf.pipeline("text-classification", folder)
    stock.model.get_input_embeddings().weight.data[stock.tokenizer.vocab["blue"]] = torch.nan
    stock.tokenizer.add_tokens(["extra"])
    stock.save_pretrained(folder)
    with inline(folder) as omni:
        lacking, first, poisoned, last = together(omni, ["extra", *TEXTS])
    assert isinstance(lacking, InvalidRequest) and "token ids are below 17" in str(lacking)
    assert isinstance(poisoned, StageError) and "NonFiniteOutput" in str(poisoned)
    assert_stock([first, last], "text-classification", folder, TEXTS[::2])


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("transcriber", {"audio": Audio(np.ones(4000), 16_000)}), ("speaker", {"text": "a"})],
)
def test_a_nan_becomes_no_transcript_and_no_sound(name, inputs, model):
    def overflow(module, args, output):
        last = type(module).__name__ == "VitsHifiGan" or getattr(module, "out_features", 0) == 31
        return output * torch.nan if last else None

    hook = torch.nn.modules.module.register_module_forward_hook(overflow)
    with hook, inline(model(name)) as omni, pytest.raises(StageError, match="NonFinite"):
        omni.generate(inputs)


def test_a_picture_is_read_upright_and_on_white(model, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)
    pixels[..., 3] = 255 * (np.arange(32) < 16)
    given = Image.fromarray(pixels).rotate(90)
    given.getexif()[0x0112] = 6
    seen = Image.fromarray(np.where(pixels[..., 3:], pixels[..., :3], 255).astype(np.uint8))
    given.save(tmp_path / "turned.png", exif=given.getexif())
    with inline(folder := model("viewer")) as omni:
        result = omni.generate({"image": Image.open(tmp_path / "turned.png")})
    assert_stock([result], "image-classification", folder, [seen])


def test_what_a_pipeline_keeps_on_itself_is_each_requests_own(model, monkeypatch):
    kind = hf.TextClassificationPipeline
    stock = kind.preprocess

    def preprocess(self, text, **kwargs):
        self.text = text
        self._postprocess_params.setdefault("first", text)
        return stock(self, text, **kwargs)

    def postprocess(self, outputs, **kwargs):
        return self.text, self._postprocess_params["first"]

    monkeypatch.setattr(kind, "preprocess", preprocess)
    monkeypatch.setattr(kind, "postprocess", postprocess)
    with inline(model("classifier")) as omni:
        results = together(omni, asking("text", TEXTS))
    assert [list(result["t"].value[0]) for result in results] == [[t, t] for t in TEXTS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_the_trial_catches_mixed_rows_and_unmasked_padding(dtype, device, monkeypatch):
    torch.manual_seed(0)
    model = hf.BertModel(hf.BertConfig(**TEXT)).to(device, dtype).eval()

    def calls(*texts, forward=model):
        ids = [torch.tensor([text], device=device) for text in texts]
        return [Call(forward, {"input_ids": x, "attention_mask": x * 0 + 1}) for x in ids]

    def merger():
        return ForwardMerger("feature-extraction", 0)

    uneven = [5, 6, 7], [8, 9, 10, 11]
    assert len(merger().merged(calls(*uneven))) == 2
    with pytest.raises(Mismatch):
        merger().merged(calls(*uneven, forward=lambda input_ids, **_: model(input_ids)))
    row, fooled = merge.padded_row, merger()
    monkeypatch.setattr(merge, "padded_row", lambda value, index, *rest: row(value, 0, *rest))
    fooled.merged(calls([5, 6], [5, 6]))  # equal rows prove nothing
    with pytest.raises(Mismatch):
        fooled.merged(calls([5, 6], [7, 8]))
