"""Clips keep their length and channels in the file that a route answers with."""

import numpy as np
import pytest

from omnistage import Audio, StageError
from omnistage.server.response.audio import FORMATS, AudioEncoder
from tests.support.media import tones

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("format", ["wav", "flac"])
async def test_a_lossless_file_keeps_every_channel(format):
    encoder, played = AudioEncoder(FORMATS[format], False), tones(8000, *range(100, 700, 100))
    await encoder.add(Audio(played, 8000))
    np.testing.assert_allclose(Audio.read(await encoder.finish()).samples, played, atol=1e-3)


async def test_a_clip_at_another_rate_is_refused():
    encoder = AudioEncoder(FORMATS["wav"], False)
    await encoder.add(Audio(tones(8000, 440), 8000))
    with pytest.raises(StageError, match="1 x 16000 Hz follows one of 1 x 8000 Hz"):
        await encoder.add(Audio(tones(16_000, 440), 16_000))
