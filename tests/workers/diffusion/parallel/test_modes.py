"""Each mode on gloo ranks, against stock diffusers in one process."""

import pytest
import torch

from omnistage import ConfigError, InvalidRequest, Preview, StageError
from tests.families import gap
from tests.support import together
from tests.support.rank_lora import save_adapter
from tests.support.rank_witness import count_work
from tests.support.ranks import Painter

pytestmark = pytest.mark.system
UNEVEN = {"height": 12, "width": 20}  # 15 tokens in Flux and Qwen-Image


def check_shares(painter, omni, component, most, **params):
    """Batched requests equal stock's, and no rank did over this share of a component's work."""
    painter.check(omni, 1, **params)  # it may be the warm-up example
    stock = count_work(painter.pipe)
    for _ in range(3):  # the stage checks each new kind of batch once, which adds to the work
        omni.collective_rpc("p", "work")
        stock.clear()
        results = painter.check(omni, **params)
        (ranks,) = omni.collective_rpc("p", "work")
        shares = [work[component] / stock[component] for work in ranks]
        if max(shares) < most:
            break
    assert max(result.stats["p"].largest_batch for result in results) >= 3
    assert min(shares) > 0 and max(shares) < most, shares
    assert omni.health()["p"][0].restarts == 0


@pytest.mark.parametrize(
    ("name", "parallel", "component", "params"),
    [
        ("sd-controlnet", {"data": 2}, "unet", {}),  # lists of residuals, in and out
        ("z-image", {"data": 2}, "transformer", {}),  # rows in lists, and texts of any length
        ("qwen-image", {"ulysses": 2}, "transformer", UNEVEN),  # masks, and a text of one token
        ("wan", {"ulysses": 2}, "transformer", {}),  # cross-attention to a whole text
        ("qwen-image", {"ring": 2}, "transformer", UNEVEN),
        ("flux", {"ring": 2, "ulysses": 2}, "transformer", UNEVEN),
    ],
    ids=str,
)
def test_ranks_share_the_work_of_batched_forwards(name, parallel, component, params, tmp_path):
    painter = Painter(name, tmp_path)
    with painter.serve(parallel) as omni:
        # Two of the texts are too short for Qwen-Image to split, so their forwards run whole.
        check_shares(painter, omni, component, 0.9 if name == "qwen-image" else 0.85, **params)


def test_cfg_gives_each_rank_a_branch_of_a_lone_request_and_vae_a_share_of_its_tiles(tmp_path):
    painter = Painter("sdxl", tmp_path)
    painter.pipe.vae.enable_tiling()
    with painter.serve({"cfg": 2, "vae": 2}) as omni:
        painter.check(omni, 1)  # the stage checks once that its guidance has an effect
        omni.collective_rpc("p", "work")
        stock = count_work(painter.pipe)
        painter.check(omni, 1)
        (ranks,) = omni.collective_rpc("p", "work")
        assert [work["unet"] for work in ranks] == [stock["unet"] / 2] * 2
        check_shares(painter, omni, "vae", 0.7, height=80, width=96)


def test_whole_calls_are_split_too_and_give_previews(tmp_path):
    painter = Painter("sd", tmp_path)
    request = painter.family.request(0)
    with painter.serve({"cfg": 2}, step_execution=False, rows_per_step=None) as omni:
        painter.check(omni, 1)  # the stage checks once that its guidance has an effect
        omni.collective_rpc("p", "work")
        params = {"p": request.params["p"] | {"preview_every": 2}}
        with omni.stream(request.inputs, seed=request.seed, params=params) as events:
            *rest, result = events
        (ranks,) = omni.collective_rpc("p", "work")
    stock = count_work(painter.pipe)
    painter.check_one(request, result)
    assert [work["unet"] for work in ranks] == [stock["unet"] / 2] * 2
    assert [event.step for event in rest if isinstance(event, Preview)] == [2, 4]


@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_a_videos_tile_stays_on_the_rank_that_has_its_earlier_frames(name, tmp_path):
    painter, size = Painter(name, tmp_path), {"height": 32, "width": 32}
    tiles = {"tile_sample_min_height": 16, "tile_sample_min_width": 16}
    if name == "wan":
        tiles |= {"tile_sample_stride_height": 12, "tile_sample_stride_width": 12}
    else:
        tiles |= {"tile_overlap_factor_height": 0.5, "tile_overlap_factor_width": 0.5}
    painter.pipe.vae.enable_tiling(**tiles)
    with painter.serve({"vae": 2}, vae_tiling=tiles) as omni:
        check_shares(painter, omni, "vae", 0.7, num_frames=17, **size)


@pytest.mark.parametrize(
    ("parallel", "work"),
    [
        ({"tensor": 2}, 0.85),
        ({"pipeline": 2}, 0.8),
        ({"hsdp": 2}, 1.01),
        ({"hsdp": {"shard": 2, "replicate": 2}, "data": 2, "ulysses": 2}, 0.5),
    ],
    ids=str,
)
def test_sharded_ranks_hold_less_and_still_take_new_weights_and_sleep(parallel, work, tmp_path):
    painter = Painter("flux", tmp_path)
    model = painter.pipe.transformer
    own = sum(weight.nbytes for weight in model.parameters())
    with painter.serve(parallel) as omni:
        check_shares(painter, omni, "transformer", work)
        held = [rank.weight_bytes for rank in omni.health()["p"][0].ranks]
        assert max(held) < painter.weight_bytes - 0.2 * own

        request = painter.family.request(0)
        before = painter.family.stock(painter.pipe, request)
        new = {n: w.data.neg_() for n, w in model.named_parameters() if "_blocks.1." in n}
        assert gap(before, painter.family.stock(painter.pipe, request)) > 10
        omni.update_weights("p", new, component="transformer")
        painter.check(omni, 2)
        for _ in ("from its files", "from the copy that is kept of edited weights"):
            omni.sleep("p", 2)
            omni.wake_up("p")
            painter.check(omni, 2)
            omni.rpc("p", "touch")

        # A fault in one request, deep in the model, is that request's alone.
        wrong = painter.family.request(1)
        wrong.params["p"]["joint_attention_kwargs"] = {"attention_mask": torch.ones(3, 5, 7)}
        failure, result = together(omni, [wrong, request])
        assert isinstance(failure, StageError)
        painter.check_one(request, result)
        assert omni.health()["p"][0].restarts == 0

        adapter = tmp_path / "adapter.safetensors"
        save_adapter(painter.pipe, adapter)
        if "hsdp" not in parallel:
            with pytest.raises(InvalidRequest, match="adapters cannot go with `parallel"):
                omni.add_lora("p", "style", adapter)
            return
        omni.add_lora("p", "style", adapter)
        plain = painter.family.stock(painter.pipe, request)
        painter.pipe.load_lora_weights(adapter)
        assert gap(plain, painter.family.stock(painter.pipe, request)) > 10
        painter.check(omni, 2, lora="style")


@pytest.mark.parametrize(
    ("name", "parallel", "options", "cause"),
    [
        ("flux", {"cfg": 2}, {}, "parallel.cfg: .* runs its branches one after another"),
        ("flux", {"data": 2}, {"max_batch_size": 1, "rows_per_step": None}, "data: has no effect"),
        ("sd-pag", {"cfg": 2}, {}, "parallel.cfg: .* swaps the model's attention processors"),
        ("flux", {"ulysses": 3}, {}, "has 2 attention heads, which cannot be split 3 ways"),
        ("sd", {"tensor": 2}, {}, "diffusers has no `_tp_plan` for UNet2DConditionModel"),
        ("sd", {"pipeline": 2}, {}, "sequence of 0 transformer blocks, and there are 2 ranks"),
    ],
    ids=["cfg", "data", "pag", "heads", "plan", "blocks"],
)
def test_a_mode_that_does_not_fit_the_model_is_refused_at_start(
    name, parallel, options, cause, tmp_path
):
    with pytest.raises(ConfigError, match=cause):
        Painter(name, tmp_path).serve(parallel, **options).start()
