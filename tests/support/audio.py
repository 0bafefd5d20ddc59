"""Encodes sound files in the formats that users have."""

import io

import av
import numpy as np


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
