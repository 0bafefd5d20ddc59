"""A Pipecat bot on `OpenAIRealtimeLLMService`, which greets a user who later interrupts it.

Runs in Pipecat's own environment. The arguments are the URL, the model, and two files that each
hold a question as 16-bit PCM at 24 kHz. It prints, as JSON, what the pipeline heard and said.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

from loguru import logger
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

RATE = 24_000
BYTES_PER_SECOND = 2 * RATE
PIECE_S = 0.02
# The user interrupts once this much has played, and this much more is waiting to be played.
PLAYED_S, UNPLAYED_S = 2, 5


class Speaker(BaseOutputTransport):
    """An output device, which takes as long to play audio as the audio lasts."""

    played = 0  # In bytes.

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        await asyncio.sleep(len(frame.audio) / BYTES_PER_SECOND)
        self.played += len(frame.audio)
        return True


class Recorder(FrameProcessor):
    """Keeps the transcripts and the answers that pass through it."""

    def __init__(self):
        super().__init__()
        self.heard, self.answers = [], []
        self.stops = 0  # How often the bot has stopped speaking.

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        match frame:
            case frames.TranscriptionFrame():
                self.heard.append(frame.text)
            case frames.LLMFullResponseStartFrame():
                # Pipecat starts an answer twice if it has asked for that answer itself.
                if not self.answers or self.answers[-1]["text"]:
                    self.answers.append({"text": "", "pcm": b""})
            case frames.BotStoppedSpeakingFrame():
                self.stops += 1
            case frames.TTSTextFrame():
                self.answers[-1]["text"] += frame.text
            case frames.TTSAudioRawFrame():
                self.answers[-1]["pcm"] += frame.audio
        await self.push_frame(frame, direction)


async def converse(url, model, first, second):
    settings = OpenAIRealtimeLLMService.Settings(model=model)
    llm = OpenAIRealtimeLLMService(api_key="none", base_url=url, settings=settings)
    user, assistant = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": "Hello!"}]))
    before, after = Recorder(), Recorder()  # Transcripts go upstream, and answers downstream.
    speaker = Speaker(TransportParams(audio_out_enabled=True))
    worker = PipelineWorker(
        Pipeline([user, before, llm, after, speaker, assistant]),
        params=PipelineParams(audio_in_sample_rate=RATE, audio_out_sample_rate=RATE),
    )
    started, finished = asyncio.Event(), {}
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())

    @llm.event_handler("on_conversation_item_updated")
    def on_item(_llm, item_id, item):
        if item and item.role == "assistant":
            finished[item_id] = item

    async def say(pcm, until):
        """Speak in real time, and then be silent until `until()` is true."""
        size = round(PIECE_S * BYTES_PER_SECOND)
        while pcm or not until():
            piece, pcm = pcm[:size].ljust(size, b"\0"), pcm[size:]
            await worker.queue_frame(frames.InputAudioRawFrame(piece, RATE, 1))
            await asyncio.sleep(PIECE_S)

    def can_interrupt():
        unplayed = sum(len(each["pcm"]) for each in after.answers[1:]) - speaker.played
        has_more = len(finished) == 2 or unplayed > UNPLAYED_S * BYTES_PER_SECOND
        return has_more and speaker.played > PLAYED_S * BYTES_PER_SECOND

    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    await started.wait()
    # Pipecat asks for a response when it first gets a context. Without this frame, that would be
    # after the first question, which would then be answered twice.
    await worker.queue_frame(frames.LLMRunFrame())
    await say(b"", until=lambda: finished and after.stops)
    speaker.played = 0
    await say(first, until=can_interrupt)
    await say(second, until=lambda: len(finished) == 3 and after.answers[-1]["pcm"])
    stored = await llm.retrieve_conversation_item(list(finished)[1])
    await runner.cancel()
    await running
    answers = [each | {"pcm": base64.b64encode(each["pcm"]).decode()} for each in after.answers]
    return {"heard": before.heard, "answers": answers, "stored": stored.content[0].transcript}


def main():
    url, model, *questions = sys.argv[1:]
    problems, truncations = [], []
    logger.add(problems.append, level="WARNING")
    # Only Pipecat's log tells that it has truncated an answer.
    logger.add(
        truncations.append,
        level="TRACE",
        filter=lambda record: record["message"].startswith("Truncating audio"),
    )
    report = asyncio.run(converse(url, model, *(Path(each).read_bytes() for each in questions)))
    print(json.dumps(report | {"errors": problems, "truncations": len(truncations)}))


if __name__ == "__main__":
    main()
