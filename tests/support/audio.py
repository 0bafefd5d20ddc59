"""Speaks test clips, and encodes sound files in the formats that users have."""

import functools
import io

import av
import numpy as np
from huggingface_hub import hf_hub_download

from omnistage import Audio

SENTENCES = ["Good morning to you all.", "Please tell me a short story about a cat."]


@functools.cache
def spoken_sentences():
    """Return a clip for each of `SENTENCES`, in a Piper voice."""
    return _spoken(" ".join(SENTENCES))


def spoken_german():
    """Return a clip of German, which that voice reads with an accent."""
    text = "Guten Morgen, meine Damen und Herren. Das Wetter ist heute sehr gut."
    return Audio.join(_spoken(text, "de"))


def _spoken(text, language=None):
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")]
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    voice.config.espeak_voice = language or voice.config.espeak_voice
    parts = voice.synthesize(text, steady)
    return [Audio(part.audio_float_array, part.sample_rate) for part in parts]


def room(seconds, level):
    """Noise whose power falls with its frequency."""
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=seconds * 16_000))
    noise = np.fft.irfft(spectrum / np.arange(60, len(spectrum) + 60) ** 0.5)
    return noise * level / noise.std()


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(samples, rate, format="wav", codec="pcm_s16le", live=False, **tags):
    file, layout = (Pipe if live else io.BytesIO)(), f"{len(samples)}c"
    frame = av.AudioFrame.from_ndarray(np.float32(samples.T).reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file, "w", format=format) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


FORMATS = [("wav", f"pcm_{kind}") for kind in ("u8", "s16le", "s24le", "f32le", "f64le", "mulaw")]
