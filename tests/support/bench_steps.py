"""Stages of known cost, for load tests."""

import asyncio
import time

from omnistage import InvalidRequest, PromptTooLong, TextDelta


def work(prompt, seconds=0.0, log=None):
    if log:
        with open(log, "a") as file:
            print(prompt, file=file)
    if prompt == "bad":
        raise ValueError("a bad prompt")
    if prompt == "invalid":
        raise InvalidRequest("not such a prompt")
    if prompt == "long":
        raise PromptTooLong("not such a prompt")
    time.sleep(seconds)
    return prompt


async def wait(prompt, seconds):
    await asyncio.sleep(seconds)
    return prompt


class Barrier:
    """Answers nobody until as many requests are in it as the prompt says."""

    def __init__(self):
        self.barriers = {}

    async def __call__(self, prompt):
        await self.barriers.setdefault(prompt, asyncio.Barrier(int(prompt))).wait()


def write(prompt, count=5, seconds=0.0):
    for _ in range(count):
        time.sleep(seconds)
        yield TextDelta("word ")
    return prompt


def read(chunks, seconds=0.0):
    for _ in chunks:
        time.sleep(seconds)


def expect(image, audio, size, rate):
    assert [list(image.size), audio.sample_rate] == [size, rate]


async def twice(prompt, worker, counter):
    for _ in range(2):
        await counter(prompt=prompt)
        await worker(prompt=prompt)
