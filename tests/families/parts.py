"""Tiny components for each family: a function returns its pipeline's constructor arguments."""

import diffusers
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tests.support import PAINTER

WORDS = ["dawn", "noon", "sunset", "night", "sky", "over", "sea", "desert", "forest", "mountains"]
TEXT_LENGTH = 16
WIDTH = 32  # of every text encoder and transformer
HEADS = {"num_attention_heads": 2, "attention_head_dim": WIDTH // 2}
BLOCKS = 3  # a step cache needs a first block, a last one, and one to skip

_ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "vocab_size": 2 + len(WORDS)}
_SD_NOISE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
    "prediction_type": "v_prediction",  # with "epsilon", the seed's noise drowns a random model
}


def _clip(suffix="", kind=transformers.CLIPTextModel):
    tokenizer = transformers.CLIPTokenizer.from_pretrained(
        PAINTER / "tokenizer", model_max_length=TEXT_LENGTH
    )
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=TEXT_LENGTH,
        projection_dim=WIDTH,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **_ENCODER,
    )
    return {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": kind(config)}


def _t5(suffix="", kind=transformers.T5EncoderModel, width=WIDTH):
    tokenizer = transformers.T5Tokenizer.from_pretrained(
        PAINTER / "tokenizer_2", model_max_length=TEXT_LENGTH
    )
    config = kind.config_class(
        vocab_size=len(tokenizer), d_model=width, d_kv=8, d_ff=WIDTH, num_layers=1, num_heads=2
    )
    return {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": kind(config)}


def _word_tokenizer():
    """Splits Qwen-Image's system prompt into the 34 tokens that its pipeline drops."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"<\|\w+\|>|\w+|[^ ]"), "removed", invert=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        unk_token="<unk>",
        chat_template="<|im_start|>user\n{{ messages[0].content }}<|im_end|>",
    )


def _vae(scaling_factor=2.0, **options):
    """Halves each side."""
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
        scaling_factor=scaling_factor,
        **options,
    )


def _unet(cross_attention_dim=WIDTH, **options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=cross_attention_dim,
        **options,
    )


def _shifting_flow():
    return diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)


def ddpm():
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    # A random model that predicts noise clips nearly every pixel, which hides differences.
    return {"unet": unet, "scheduler": diffusers.DDPMScheduler(prediction_type="v_prediction")}


def stable_diffusion(**unet_options):
    return _clip() | {
        "unet": _unet(**unet_options),
        "vae": _vae(),
        "scheduler": diffusers.PNDMScheduler(skip_prk_steps=True, **_SD_NOISE),
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }


def image_to_image():
    return stable_diffusion() | {"scheduler": diffusers.DPMSolverMultistepScheduler(**_SD_NOISE)}


def inpainting():
    scheduler = diffusers.DDIMScheduler(clip_sample=False, **_SD_NOISE)
    return stable_diffusion(in_channels=9) | {"scheduler": scheduler}


def controlnet():
    parts = stable_diffusion()
    return parts | {
        "controlnet": diffusers.ControlNetModel.from_unet(
            parts["unet"], conditioning_embedding_out_channels=(16, 16)
        ),
        "scheduler": diffusers.UniPCMultistepScheduler(**_SD_NOISE),
    }


def controlnets():
    parts = controlnet()
    return parts | {
        "controlnet": diffusers.MultiControlNetModel(
            [parts["controlnet"], controlnet()["controlnet"]]
        )
    }


def animatediff():
    parts = stable_diffusion()
    motion = diffusers.MotionAdapter(
        (16, 32),
        1,
        motion_norm_num_groups=4,
        motion_num_attention_heads=2,
        use_motion_mid_block=False,
    )
    own = {name: parts[name] for name in ("tokenizer", "text_encoder", "unet", "vae")}
    scheduler = diffusers.DDIMScheduler(clip_sample=False, **_SD_NOISE)
    return own | {"motion_adapter": motion, "scheduler": scheduler}


def image_encoder(kind=transformers.CLIPVisionModelWithProjection):
    config = transformers.CLIPVisionConfig(
        image_size=16, patch_size=8, projection_dim=WIDTH, **_ENCODER
    )
    return kind(config)


def sdxl():
    return {
        **_clip(),
        **_clip("_2", transformers.CLIPTextModelWithProjection),
        "unet": _unet(
            cross_attention_dim=2 * WIDTH,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=WIDTH + 6 * 8,
        ),
        "vae": _vae(),
        "scheduler": diffusers.EulerAncestralDiscreteScheduler(**_SD_NOISE),
    }


def sd3():
    return {
        **_clip("", transformers.CLIPTextModelWithProjection),
        **_clip("_2", transformers.CLIPTextModelWithProjection),
        **_t5("_3", width=2 * WIDTH),
        "transformer": diffusers.SD3Transformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_layers=BLOCKS,
            joint_attention_dim=2 * WIDTH,
            caption_projection_dim=WIDTH,
            pooled_projection_dim=2 * WIDTH,
            pos_embed_max_size=16,
            **HEADS,
        ),
        "vae": _vae(shift_factor=0.06),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    }


def flux():
    return {
        **_clip(),
        **_t5("_2"),
        "transformer": diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            joint_attention_dim=WIDTH,
            pooled_projection_dim=WIDTH,
            guidance_embeds=True,
            axes_dims_rope=(4, 6, 6),
            **HEADS,
        ),
        "vae": _vae(4.0, shift_factor=0.12),
        "scheduler": _shifting_flow(),
    }


def qwen_image(halvings=1, num_res_blocks=1):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_DECODER | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
        },
    )
    return {
        "tokenizer": _word_tokenizer(),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "transformer": diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=BLOCKS,
            joint_attention_dim=WIDTH,
            axes_dims_rope=(4, 6, 6),
            **HEADS,
        ),
        "vae": diffusers.AutoencoderKLQwenImage(
            base_dim=4,
            z_dim=4,
            dim_mult=[1] * (halvings + 1),
            num_res_blocks=num_res_blocks,
            temperal_downsample=[False] * halvings,
            latents_mean=[0.1] * 4,
            latents_std=[0.5] * 4,
        ),
        "scheduler": _shifting_flow(),
    }


def qwen_image_edit():
    # The pipeline scales every input image to a megapixel, so the VAE must shrink it at once.
    parts = qwen_image(halvings=6, num_res_blocks=0)
    # The real processor needs torchvision. With given embeddings this stand-in is never called.
    return parts | {"processor": _word_tokenizer()}


def pixart():
    return _t5() | {
        "transformer": diffusers.PixArtTransformer2DModel(
            sample_size=8,
            num_layers=BLOCKS,
            cross_attention_dim=WIDTH,
            caption_channels=WIDTH,
            **HEADS,
        ),
        "vae": _vae(),
        "scheduler": diffusers.DPMSolverMultistepScheduler(),
    }


def sana():
    return {
        "tokenizer": _word_tokenizer(),
        "text_encoder": transformers.Gemma2Model(
            transformers.Gemma2Config(head_dim=16, **_DECODER)
        ),
        "transformer": diffusers.SanaTransformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_layers=BLOCKS,
            num_cross_attention_heads=2,
            cross_attention_head_dim=WIDTH // 2,
            cross_attention_dim=WIDTH,
            caption_channels=WIDTH,
            **HEADS,
        ),
        "vae": diffusers.AutoencoderDC(
            latent_channels=4,
            encoder_block_out_channels=(8, 8),
            decoder_block_out_channels=(8, 8),
            encoder_layers_per_block=(1, 1),
            decoder_layers_per_block=(1, 1),
            encoder_qkv_multiscales=((), ()),
            decoder_qkv_multiscales=((), ()),
        ),
        "scheduler": diffusers.DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }


def z_image():
    return {
        "tokenizer": _word_tokenizer(),
        "text_encoder": transformers.Qwen3Model(transformers.Qwen3Config(head_dim=16, **_DECODER)),
        "transformer": diffusers.ZImageTransformer2DModel(
            in_channels=4,
            dim=WIDTH,
            n_layers=BLOCKS,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=WIDTH,
            axes_dims=[4, 6, 6],
            axes_lens=[128, 32, 32],
        ),
        "vae": _vae(4.0, shift_factor=0.12),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    }


def _wan_transformer(in_channels=4, **options):
    return diffusers.WanTransformer3DModel(
        **options,
        in_channels=in_channels,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=16,
        ffn_dim=WIDTH,
        num_layers=BLOCKS,
        rope_max_seq_len=32,
        **HEADS,
    )


def wan():
    return _t5(kind=transformers.UMT5EncoderModel) | {
        "transformer": _wan_transformer(),
        "vae": diffusers.AutoencoderKLWan(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 2, 2],
            num_res_blocks=1,
            temperal_downsample=[True, True],
            latents_mean=[0.1] * 4,
            latents_std=[1.5] * 4,
            scale_factor_spatial=4,
        ),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }


def wan_two_transformers():
    return wan() | {"transformer_2": _wan_transformer(), "boundary_ratio": 0.8}


def wan_image_to_video():
    return wan() | {
        "transformer": _wan_transformer(12, image_dim=WIDTH, added_kv_proj_dim=WIDTH),
        "image_encoder": image_encoder(transformers.CLIPVisionModel),
        "image_processor": transformers.CLIPImageProcessorPil(size=16, crop_size=16),
    }


def ltx():
    return _t5() | {
        "transformer": diffusers.LTXVideoTransformer3DModel(
            in_channels=8,
            out_channels=8,
            num_layers=BLOCKS,
            cross_attention_dim=WIDTH,
            caption_channels=WIDTH,
            **HEADS,
        ),
        "vae": diffusers.AutoencoderKLLTXVideo(
            latent_channels=8,
            block_out_channels=(8, 8),
            down_block_types=("LTXVideoDownBlock3D",) * 2,
            decoder_block_out_channels=(8, 8),
            layers_per_block=(1, 1, 1),
            decoder_layers_per_block=(1, 1, 1),
            spatio_temporal_scaling=(True, False),
            decoder_spatio_temporal_scaling=(True, False),
            patch_size=2,
        ),
        "scheduler": _shifting_flow(),
    }


def cogvideox():
    return _t5() | {
        "transformer": diffusers.CogVideoXTransformer3DModel(
            in_channels=4,
            out_channels=4,
            time_embed_dim=16,
            text_embed_dim=WIDTH,
            num_layers=BLOCKS,
            sample_width=4,
            sample_height=4,
            sample_frames=9,
            max_text_seq_length=TEXT_LENGTH,
            use_rotary_positional_embeddings=True,  # a pair, as long as a guided call's batch
            **HEADS,
        ),
        "vae": diffusers.AutoencoderKLCogVideoX(
            down_block_types=("CogVideoXDownBlock3D",) * 3,
            up_block_types=("CogVideoXUpBlock3D",) * 3,
            block_out_channels=(8, 8, 8),
            latent_channels=4,
            layers_per_block=1,
            norm_num_groups=2,
        ),
        "scheduler": diffusers.CogVideoXDPMScheduler(
            prediction_type="v_prediction", timestep_spacing="trailing", clip_sample=False
        ),
    }


def stable_audio():
    return _t5() | {
        "projection_model": diffusers.StableAudioProjectionModel(WIDTH, WIDTH, 0, 1),
        "transformer": diffusers.StableAudioDiTModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=BLOCKS,
            num_key_value_attention_heads=1,
            cross_attention_dim=WIDTH // 2,
            cross_attention_input_dim=WIDTH,
            time_proj_dim=16,
            global_states_input_dim=2 * WIDTH,
            **HEADS,
        ),
        "vae": diffusers.AutoencoderOobleck(
            encoder_hidden_size=8,
            downsampling_ratios=[4, 4],
            channel_multiples=[1, 2],
            decoder_channels=8,
            decoder_input_channels=4,
            sampling_rate=8000,
        ),
        # The published model's cosine scheduler needs torchsde.
        "scheduler": diffusers.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction"),
    }
