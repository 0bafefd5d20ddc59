"""The three models of `voice_chat` as a Pipecat pipeline in one process.

Runs in Pipecat's own environment: `.venv/pipecat/bin/python -m benchmarks.peers.on_pipecat`. It
replies to `Program.ask(wav, speech_end)` with the `latency`, the `transcript` and the `answer`.

The WAV file is fed in real time, as a new conversation. The latency runs from the second
`speech_end` of that file to the first audio of the answer.
"""

import argparse
import asyncio
import itertools
import json
import os
import sys
import tempfile
import threading
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel, decode_audio
from huggingface_hub import hf_hub_download
from loguru import logger  # type: ignore[import-not-found]
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.piper.tts import PiperTTSService
from pipecat.services.settings import LLMSettings
from pipecat.services.whisper.stt import WhisperSTTService
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

WHISPER = "openai/whisper-tiny"
LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
SYSTEM = "You are a voice assistant. Answer in short, plain sentences."
GREEDY = {"do_sample": False, "repetition_penalty": 1.1, "max_new_tokens": 160}
SILENCE_S = 0.5
# Each model runs at its own sample rate, so that no resampler delays the pipeline.
INPUT_RATE = 16_000
OUTPUT_RATE = 22_050
FRAME_S = 0.02
TURN_TIMEOUT_S = 180
CORES = len(os.sched_getaffinity(0))


class GreedyWhisper(WhisperSTTService):  # type: ignore[misc]
    """Pipecat's Whisper service with one beam, for which the service has no setting."""

    def _load(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            TransformersConverter(WHISPER).convert(folder, force=True)
            AutoTokenizer.from_pretrained(WHISPER).backend_tokenizer.save(
                f"{folder}/tokenizer.json"
            )
            model = WhisperModel(folder, "cpu", compute_type=self._compute_type, cpu_threads=CORES)
        greedy = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
        model.transcribe = partial(model.transcribe, **greedy)
        self._model = model


class TokenStreamer:
    """Passes each token's text from `generate` to the event loop, and then None.

    transformers' own streamers wait for whole words, which would delay the end of each sentence.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.texts: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        decoder = DecodeStream(skip_special_tokens=True)
        self._decode = partial(decoder.step, tokenizer.backend_tokenizer)

    def put(self, tokens: torch.Tensor) -> None:
        is_prompt = tokens.ndim == 2
        if not is_prompt and (text := self._decode(tokens.item())):
            self._loop.call_soon_threadsafe(self.texts.put_nowait, text)

    def end(self) -> None:
        self._loop.call_soon_threadsafe(self.texts.put_nowait, None)


class TransformersLLM(LLMService):  # type: ignore[misc]
    """Streams transformers' `generate` from a thread, and keeps the KV cache between turns."""

    def __init__(self) -> None:
        # Pipecat wants a value for every setting, and None for one that a service does not use.
        unused = dict.fromkeys(vars(LLMSettings()).keys() - {"model", "extra", "extensions"})
        super().__init__(settings=LLMSettings(model=LLM, **unused))
        self._tokenizer = AutoTokenizer.from_pretrained(LLM)
        self._llm = AutoModelForCausalLM.from_pretrained(LLM, dtype=torch.float32)
        self._cache = DynamicCache(config=self._llm.config)
        self._cached_tokens: list[int] = []
        self._thread = ThreadPoolExecutor(1)

    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        if not isinstance(frame, frames.LLMContextFrame):
            await self.push_frame(frame, direction)
            return
        await self.push_frame(frames.LLMFullResponseStartFrame())
        streamer, stop = TokenStreamer(self._tokenizer), threading.Event()
        generating = self._thread.submit(self._generate, frame.context.messages, streamer, stop)
        try:
            while text := await streamer.texts.get():
                await self.push_frame(frames.LLMTextFrame(text))
        finally:
            stop.set()  # An interruption cancels this task, but not the thread.
        await asyncio.wrap_future(generating)
        await self.push_frame(frames.LLMFullResponseEndFrame())

    @torch.inference_mode()
    def _generate(
        self, messages: list[Any], streamer: TokenStreamer, stop: threading.Event
    ) -> None:
        try:
            prompt = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            pairs = zip(self._cached_tokens, prompt.input_ids[0, :-1].tolist(), strict=False)
            shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            if stale := len(self._cached_tokens) - shared:
                self._cache.crop(-stale)
            tokens = self._llm.generate(
                **prompt,
                **GREEDY,
                cache=self._cache,
                streamer=streamer,
                stopping_criteria=[lambda *_, **__: stop.is_set()],
            )
            self._cached_tokens = tokens[0, : self._cache.get_seq_length()].tolist()
        except Exception:
            streamer.end()
            raise


class FirstAudio(FrameProcessor):  # type: ignore[misc]
    """Takes the place of an output transport, and records when an answer's first audio arrives."""

    arrived: float | None = None

    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.InterruptionFrame):  # Each turn of the user starts with one.
            self.arrived = None
        elif isinstance(frame, frames.TTSAudioRawFrame) and self.arrived is None:
            self.arrived = time.perf_counter()
        await self.push_frame(frame, direction)


def _piper(threads: int) -> Any:
    stem = f"{VOICE}.onnx"
    model, _ = (Path(hf_hub_download("rhasspy/piper-voices", stem + end)) for end in ("", ".json"))
    settings = PiperTTSService.Settings(voice=model.stem)
    service = PiperTTSService(download_dir=model.parent, settings=settings)
    # By default, ONNX Runtime's idle threads spin on the cores that the LLM needs.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    service._voice.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return service


class Bot:
    """The pipeline, and a microphone that plays recordings into it."""

    def __init__(self, *, whisper_type: str, piper_threads: int) -> None:
        self._context = LLMContext()
        self._tts, self._first_audio = _piper(piper_threads), FirstAudio()
        # The turn ends as soon as the VAD has heard the silence and the transcript is there.
        stop = SpeechTimeoutUserTurnStopStrategy(user_speech_timeout=0)
        user, assistant = LLMContextAggregatorPair(
            self._context,
            user_params=LLMUserAggregatorParams(
                vad_analyzer=SileroVADAnalyzer(params=VADParams(stop_secs=SILENCE_S)),
                user_turn_strategies=UserTurnStrategies(stop=[stop]),
            ),
        )
        stt = GreedyWhisper(
            compute_type=whisper_type, settings=GreedyWhisper.Settings(model=WHISPER, language="en")
        )
        self.worker = PipelineWorker(
            Pipeline([stt, user, TransformersLLM(), self._tts, self._first_audio, assistant]),
            params=PipelineParams(
                audio_in_sample_rate=INPUT_RATE,
                audio_out_sample_rate=OUTPUT_RATE,
                enable_metrics=False,
                enable_usage_metrics=False,
            ),
            enable_rtvi=False,
            enable_turn_tracking=False,
            idle_timeout_secs=None,
        )
        self.started, self._answered = asyncio.Event(), asyncio.Event()
        self.worker.add_event_handler("on_pipeline_started", lambda *_: self.started.set())
        assistant.add_event_handler("on_assistant_turn_stopped", self._on_answer)

    def _on_answer(self, _aggregator: Any, message: Any) -> None:
        if not message.interrupted:
            self._answered.set()

    async def warm_up(self) -> None:
        """Answer a question in the bot's own voice."""
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with wave.open(file.name, "wb") as recording:
                self._tts._voice.synthesize_wav("What is the capital of France?", recording)
            await self.ask(wav=file.name, speech_end=0)

    async def ask(self, wav: str, speech_end: float) -> dict[str, Any]:
        """Speak a recording, and then silence until the whole answer has been synthesized."""
        self._context.set_messages([{"role": "system", "content": SYSTEM}])
        known = len(self._context.messages)
        pcm = (decode_audio(wav, INPUT_RATE) * 32768).astype(np.int16).tobytes()
        size = 2 * round(FRAME_S * INPUT_RATE)
        began = time.perf_counter()
        for count in range(1, round(TURN_TIMEOUT_S / FRAME_S)):
            await asyncio.sleep(began + count * FRAME_S - time.perf_counter())
            piece = pcm[(count - 1) * size : count * size].ljust(size, b"\0")
            await self.worker.queue_frame(frames.InputAudioRawFrame(piece, INPUT_RATE, 1))
            if count * FRAME_S <= speech_end or count == 1:
                self._answered.clear()  # An answer in a pause of the question does not count.
            elif self._answered.is_set() and self._first_audio.arrived is not None:
                *earlier, answer = self._context.messages[known:]
                heard = (each["content"].strip() for each in earlier if each["role"] == "user")
                return {
                    "latency": self._first_audio.arrived - began - speech_end,
                    "transcript": " ".join(heard),
                    "answer": answer["content"],
                }
        raise TimeoutError(f"{wav} got no spoken answer within {TURN_TIMEOUT_S} s")


async def serve(*, whisper_type: str, piper_threads: int) -> None:
    bot = Bot(whisper_type=whisper_type, piper_threads=piper_threads)
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(bot.worker)
    running = asyncio.create_task(runner.run())
    try:
        await asyncio.wait_for(bot.started.wait(), TURN_TIMEOUT_S)
        await bot.warm_up()
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(f"answer: {json.dumps(await bot.ask(*json.loads(line)))}", flush=True)
    finally:
        await runner.cancel()
        await running


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer spoken questions with Pipecat.")
    parser.add_argument("--whisper-type", default="int8", help="CTranslate2's compute type")
    parser.add_argument("--llm-threads", type=int, default=CORES)
    parser.add_argument("--piper-threads", type=int, default=CORES)
    args = parser.parse_args()
    logger.remove()
    logger.add(sys.stderr, level="ERROR")
    torch.set_num_threads(args.llm_threads)
    asyncio.run(serve(whisper_type=args.whisper_type, piper_threads=args.piper_threads))


if __name__ == "__main__":
    main()
