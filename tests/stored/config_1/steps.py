"""The code that pipeline.yaml names. It is never run."""


def lines(text):
    return text.splitlines()


def is_long(text):
    return len(text) > 80


def width(image):
    return image.width


class Scorer:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, image, offset):
        return [self.scale * each.width + offset for each in image]


class Probe:
    def ping(self):
        return "pong"
