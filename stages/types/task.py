"""The task stage's options and output, and what each of transformers' task pipelines takes."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct, structs

from ...transport.errors import ConfigError, InvalidRequest, unknown
from ...transport.messages import Signature
from ...transport.values.audio import Audio
from ..options.common import ModelOptions, Seed
from ..options.convert import convert


class Task(NamedTuple):
    """Listed by hand, as most pipelines take any keyword and drop those that they do not know."""

    needs: str  # the first is the pipeline's positional argument
    takes: str = ""


_LABELS = "top_k function_to_apply"
_WRITING = "return_full_text stop_sequence skip_special_tokens clean_up_tokenization_spaces"
TASKS = {
    "any-to-any": Task("text", f"image audio {_WRITING} max_new_tokens generate_kwargs"),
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
    "image-text-to-text": Task("image text", f"{_WRITING} max_new_tokens generate_kwargs"),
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
        "text", f"{_WRITING} prefix handle_long_generation truncation add_special_tokens"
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
_BY_CLASS_ENDING = {
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "ForDepthEstimation": "depth-estimation",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForMaskedLM": "fill-mask",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "image-segmentation",
    "ForSequenceClassification": "text-classification",
    "ForSpeechToText": "automatic-speech-recognition",
    "ForTokenClassification": "token-classification",
    "ForUniversalSegmentation": "image-segmentation",
    "ForVideoClassification": "video-classification",
    "CLIPModel": "zero-shot-image-classification",
    "ClapModel": "zero-shot-audio-classification",
    "MoonshineForConditionalGeneration": "automatic-speech-recognition",
    "SiglipModel": "zero-shot-image-classification",
    "SpeechEncoderDecoderModel": "automatic-speech-recognition",
    "VitsModel": "text-to-audio",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
}


def task_of(config: Mapping[str, Any]) -> str | None:
    """What the class in a model's config.json was trained for, unless that is to write text."""
    name = str((config.get("architectures") or [""])[0])
    task = next((task for end, task in _BY_CLASS_ENDING.items() if name.endswith(end)), None)
    if task == "object-detection" and "text_config" in config:
        return "zero-shot-object-detection"
    if task == "text-classification" and {"conv_dim", "feature_projection_input_dim"} & {*config}:
        return "audio-classification"  # wav2vec2 and its kin
    if task == "text-classification" and "entailment" in str(config.get("id2label")).lower():
        return "zero-shot-classification"
    return task


class _Seeded(Struct):
    seed: Seed | None = None


class TaskOutput(Struct, frozen=True):
    """`value` is the pipeline's own result. The rest is picked from it, where it has any."""

    value: Any
    text: str | None = None
    label: str | None = None
    score: float | None = None
    audio: Audio | None = None


class TaskOptions(ModelOptions, frozen=True, kw_only=True, tag="task"):
    output_type: ClassVar[type[Struct]] = TaskOutput
    engine: ClassVar[str] = "omnistage.workers.task.engine:TaskEngine"
    streams_text: ClassVar[str | None] = None

    task: str | None = None
    """One of transformers' [task pipelines](tasks.md#inputs-and-parameters), such as
    `automatic-speech-recognition`. Default: from the model's class in `config.json`."""

    def resolved(self, folder: Path) -> Self:
        plain = ModelOptions(model=self.model)
        for name in ("lora_path", "lora_scale", "max_cpu_loras"):
            if getattr(self, name) != getattr(plain, name):
                raise ConfigError(f"{name}: a task stage takes no adapters")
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
        super().check_present(["text" if name == "prompt" else name for name in names], signature)
