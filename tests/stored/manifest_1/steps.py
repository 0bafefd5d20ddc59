import os
from pathlib import Path

from PIL import Image


def stamp(prompt, text, image):
    with Path("calls.txt").open("a") as calls:
        print(prompt, file=calls)
    if prompt == "w4" and "OUTAGE" in os.environ:
        raise MemoryError
    return {"picture": image.transpose(Image.Transpose.ROTATE_90), "bytes": b"", "text": text}
