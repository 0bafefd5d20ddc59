"""The `task` stage type, which runs one of transformers' task pipelines.

`TaskOutput` declares the result, and `TaskOptions` the config keys and the checks. `TASKS` lists
each pipeline's arguments, and `task_of` guesses a model's task. The engine is in workers/task/.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct, structs

from ...transport.errors import ConfigError, InvalidRequest, unknown
from ...transport.messages import Signature
from ...transport.values.audio import Audio
from ..options.common import ModelOptions, Seed
from ..options.convert import convert
from ..options.quantization import check_quantization


class Task(NamedTuple):
    """A task pipeline's required and optional arguments, each a string of names.

    They are listed here because most pipelines accept any keyword, and ignore an unknown one.
    """

    needs: str  # the first is the pipeline's positional argument
    takes: str = ""


_LABELS = "top_k function_to_apply"
_GENERATION = "return_full_text stop_sequence skip_special_tokens clean_up_tokenization_spaces"
TASKS = {
    "any-to-any": Task("text", f"image audio {_GENERATION} max_new_tokens generate_kwargs"),
    "audio-classification": Task("audio", _LABELS),
    "automatic-speech-recognition": Task(
        "audio", "chunk_length_s stride_length_s return_timestamps return_language generate_kwargs"
    ),
    "decision": Task("text questions"),
    "depth-estimation": Task("image"),
    "document-question-answering": Task(
        "image question",
        "word_boxes lang top_k doc_stride max_answer_len max_seq_len handle_impossible_answer",
    ),
    "feature-extraction": Task("text", "truncation tokenize_kwargs return_tensors"),
    "fill-mask": Task("text", "top_k targets tokenizer_kwargs"),
    "image-classification": Task("image", _LABELS),
    "image-feature-extraction": Task("image", "pool image_processor_kwargs return_tensors"),
    "image-segmentation": Task(
        "image", "subtask threshold mask_threshold overlap_mask_area_threshold"
    ),
    "image-text-to-text": Task("image text", f"{_GENERATION} max_new_tokens generate_kwargs"),
    "keypoint-matching": Task("images", "threshold"),
    "mask-generation": Task(
        "image",
        "points_per_batch points_per_crop crops_n_layers crop_overlap_ratio crops_nms_thresh "
        "crop_n_points_downscale_factor pred_iou_thresh stability_score_offset mask_threshold "
        "stability_score_thresh max_hole_area max_sprinkle_area output_rle_mask output_bboxes_mask",
    ),
    "object-detection": Task("image", "threshold"),
    "table-question-answering": Task("table query", "sequential padding truncation"),
    "text-classification": Task(
        "text", f"text_pair {_LABELS} truncation max_length padding add_special_tokens"
    ),
    "text-generation": Task(
        "text", f"{_GENERATION} prefix handle_long_generation truncation add_special_tokens"
    ),
    "text-to-audio": Task("text", "forward_params generate_kwargs"),
    "token-classification": Task("text", "aggregation_strategy ignore_labels stride truncation"),
    "video-classification": Task("video", f"{_LABELS} num_frames"),
    "zero-shot-audio-classification": Task("audio candidate_labels", "hypothesis_template"),
    "zero-shot-classification": Task(
        "text candidate_labels", "hypothesis_template multi_label truncation"
    ),
    "zero-shot-image-classification": Task("image candidate_labels", "hypothesis_template"),
    "zero-shot-object-detection": Task("image candidate_labels", "threshold top_k"),
}
_ALIASES = {
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "text-to-speech": "text-to-audio",
}
# The endings of the model classes' names, by the task that those classes are trained for.
_CLASS_ENDINGS: dict[str, str | tuple[str, ...]] = {
    "audio-classification": "ForAudioClassification",
    "automatic-speech-recognition": (
        "ForCTC",
        "ForSpeechToText",
        "SpeechEncoderDecoderModel",
        "WhisperForConditionalGeneration",
    ),
    "depth-estimation": "ForDepthEstimation",
    "fill-mask": "ForMaskedLM",
    "image-classification": ("ForImageClassification", "ForImageClassificationWithTeacher"),
    "image-segmentation": ("ForSemanticSegmentation", "ForUniversalSegmentation"),
    "object-detection": "ForObjectDetection",
    "text-classification": "ForSequenceClassification",
    "text-to-audio": ("BarkModel", "VitsModel"),
    "token-classification": "ForTokenClassification",
    "video-classification": "ForVideoClassification",
    "zero-shot-audio-classification": "ClapModel",
    "zero-shot-image-classification": ("CLIPModel", "SiglipModel"),
}
# The model types whose generating class has a task. This repeats part of transformers' auto
# mappings, which take seconds to import.
GENERATORS = {
    "any-to-any": "janus qwen2_5_omni qwen3_omni_moe",
    "automatic-speech-recognition": "canary cohere_asr_v2 fun_asr_nano glmasr moonshine "
    "moonshine_streaming moss_transcribe_diarize nemo_speechlm omniasr qwen3_asr speech_to_text "
    "vibevoice_asr voxtral",
    "text-to-audio": "csm dia gradium_phonon_tts higgs_audio_v2 musicgen musicgen_melody "
    "pocket_tts vibevoice",
}


def task_of(config: Mapping[str, Any]) -> str | None:
    """Return the task of the class in a model's config.json. A language model has none."""
    name = str((config.get("architectures") or [""])[0])
    task = next((task for task, endings in _CLASS_ENDINGS.items() if name.endswith(endings)), None)
    if task is None:
        kind = config.get("model_type")
        return next((task for task, kinds in GENERATORS.items() if kind in kinds.split()), None)
    if task == "object-detection" and "text_config" in config:
        return "zero-shot-object-detection"
    if task == "text-classification" and {"conv_dim", "feature_projection_input_dim"} & {*config}:
        return "audio-classification"  # wav2vec2 and similar models
    if task == "text-classification" and "entailment" in str(config.get("id2label")).lower():
        return "zero-shot-classification"
    return task


class _Seeded(Struct):
    """The one argument that can be checked before the pipeline has loaded."""

    seed: Seed | None = None


class TaskOutput(Struct, frozen=True):
    """A task stage's result. `value` is the pipeline's own, and the rest is picked from it."""

    # How `omnistage run` saves this struct; see orchestrator/saving.py.
    omits_unset: ClassVar[bool] = True
    summary_fields: ClassVar[tuple[str, ...]] = ("text",)

    value: Any
    text: str | None = None
    label: str | None = None
    score: float | None = None
    audio: Audio | None = None
    images: list[Any] | None = None
    finish_reason: str | None = None


class TaskOptions(ModelOptions, frozen=True, kw_only=True, tag="task"):
    """The config of a task stage."""

    output_type: ClassVar[type[Struct]] = TaskOutput
    engine: ClassVar[str] = "omnistage.workers.task.engine:TaskEngine"
    streams_chunks: ClassVar[str | None] = "audio"
    keeps_heap: ClassVar[bool] = True
    takes_references: ClassVar[bool] = True
    opens_paths: ClassVar[bool] = False

    task: str | None = None
    """One of transformers' [task pipelines](tasks.md#inputs-and-parameters), such as
    `automatic-speech-recognition`. Default: from the model's class in `config.json`."""
    quantization: str | dict[str, Any] | None = None
    """`int8`, `int4`, `fp8`, or a back end with [its settings](text.md#quantization)."""

    @property
    def makes_text(self) -> bool:
        """False, as most tasks' `text` is a transcript. A model that chats says so in `Ready`."""
        return False

    def resolved(self, folder: Path) -> Self:
        check_quantization(self.quantization, self.load_kwargs)
        self.refuse_adapters()
        if "local_files_only" in self.load_kwargs:  # it would reach the pipeline's own call
            raise ConfigError("load_kwargs.local_files_only: set HF_HUB_OFFLINE=1 instead")
        task = self.task and _ALIASES.get(self.task, self.task)
        if task is not None and task not in TASKS:
            raise ConfigError(f"task: {unknown('task', task, TASKS)}")
        return structs.replace(super().resolved(folder), task=task)

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        convert({"seed": arguments.get("seed")}, _Seeded, InvalidRequest)

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        if "prompt" in names and "text" in names:
            raise InvalidRequest("'prompt' stands for 'text'; give one of them")
        alias = "text" if "text" in signature.names else "prompt"
        names = [alias if name == "prompt" else name for name in names]
        if "messages" in names and "audio" in signature.required:  # Their sound is transcribed.
            names.append("audio")
        super().check_present(names, signature)
