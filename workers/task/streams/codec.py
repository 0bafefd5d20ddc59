"""Finds out at load how a model's sound can be decoded before all of its codes are made.

One short request shows where the codec's input comes from, since a decoding loop feeds each frame
to its next forward. Changing parts of a longer input then shows how far the codec looks ahead and
back. No model has code of its own here."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...model.merged.steps import Observer, SteppedCall
from ...model.wrapping import Function, wrap_method
from ...nested import leaves, map_leaves

_HALF = 48  # The check decodes twice this many frames, and changes each half in turn.
_TOLERANCE = 0.05  # A window at the wrong place differs by far more.
_LARGEST_FRAME = 4096  # In elements.
_LONGEST_FADE = 1024  # In samples.
_FEWEST_FRAMES = 4  # With fewer, channels could match by chance.
# The methods that decode. The second starts afresh at fixed frames, so it must get all of them.
_DECODE, _DECODE_IN_CHUNKS = "decode", "chunked_decode"


class Unstreamable(Exception):
    """Sound cannot be decoded early. The message is the reason that `health()` shows."""


class Decode(NamedTuple):
    """One call of a codec's `decode`."""

    function: Function
    arguments: tuple[Any, dict[str, Any]]
    samples: Tensor  # [channels, samples]

    @property
    def codes(self) -> Tensor:
        given: list[Tensor] = leaves(self.arguments, Tensor)
        return max(given, key=Tensor.numel)


class Recording(Observer):
    """What a request has fed to its loop's forwards, and what its codec has decoded."""

    def __init__(self) -> None:
        self.frames: dict[str, list[Tensor]] = {}  # By the argument's name, flat.
        self.decodes: list[Decode] = []
        self._prompted = False

    def on_loop(self, model: nn.Module) -> None:
        self.frames, self._prompted = {}, False  # An omni model's first loop writes text.

    def on_forward(self, model: nn.Module, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items() if self._prompted else ():
            is_frame = isinstance(value, Tensor) and "mask" not in name and "position" not in name
            if is_frame and value.numel() <= _LARGEST_FRAME:
                self.frames.setdefault(name, []).append(value.flatten().clone())

    def on_tokens(self, model: nn.Module, rows: Tensor, ended: Tensor) -> None:
        self._prompted = True

    def on_decode(self, decode: Decode) -> None:
        self.decodes.append(decode)


class Layout(NamedTuple):
    """Channel `c` of the codec's frame `t` is `scales[c]` times element `columns[c]` of the frame
    `t + delays[c]` that the argument `name` gets, plus `shifts[c]`."""

    name: str
    columns: Tensor
    delays: Tensor
    scales: Tensor
    shifts: Tensor

    def codes(self, frames: list[Tensor], start: int, end: int) -> Tensor:
        fed = torch.stack(frames[start : end + int(self.delays.max())]).cpu().double()
        times = torch.arange(end - start) + self.delays[:, None]
        return fed[times, self.columns[:, None]] * self.scales[:, None] + self.shifts[:, None]


@dataclass
class Windows:
    """Decodes a window of frames. `ahead` and `behind` are the frames of context that it needs."""

    layout: Layout
    example: Decode
    time_axis: int
    size: float  # A code from this on marks an end or padding.
    fade: Tensor  # The gains of the first samples, with which a processor avoids a click.
    hop = ahead = 0  # `hop` is in samples for each frame.
    behind: float = 0

    def decode(self, codes: Tensor) -> Tensor:
        """Decode [channels, frames] with the example's other arguments."""
        like = self.example.codes
        shape = [*like.movedim(self.time_axis, -1).shape[:-1], -1]
        given = codes.reshape(shape).movedim(-1, self.time_axis)
        given = (given if like.is_floating_point() else given.round()).to(like)
        args, kwargs = map_leaves(self.example.arguments, lambda v: given if v is like else v)
        return samples_of(self.example.function(*args, **kwargs))


def record_decodes(pipeline: Any) -> None:
    """Show each call's `Recording` what the codecs of the model or its processor decode.

    Raises `Unstreamable` if there are none."""
    found = False
    held = vars(pipeline.processor).values() if getattr(pipeline, "processor", None) else ()
    waiting: list[Any] = [pipeline.model, *(each for each in held if isinstance(each, nn.Module))]
    while waiting:
        module = waiting.pop()
        name = _DECODE if hasattr(module, _DECODE) else _DECODE_IN_CHUNKS
        if hasattr(module, name) and hasattr(module, "config"):
            wrap_method(module, name, _recorded_decode)
            found = True
        else:
            waiting += module.children()
    if not found:
        raise Unstreamable("it has no codec")


def _recorded_decode(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    output = stock(*args, **kwargs)
    if (call := SteppedCall.current()) is not None and isinstance(call.observer, Recording):
        call.observer.on_decode(Decode(stock, (args, kwargs), samples_of(output)))
    return output


def samples_of(output: Any) -> Tensor:
    sound: Tensor = next(each for each in leaves(output, Tensor) if each.is_floating_point())
    return sound.reshape(-1, sound.shape[-1]).to("cpu", torch.float32, copy=True)


def windows_of(recording: Recording, sound: Tensor) -> Windows | None:
    """Return how to decode windows, or None if the loop itself decodes each frame as it is made."""
    decodes = recording.decodes
    decoded = torch.cat([sound[:, :0], *(each.samples for each in decodes)], -1)
    if len(decodes) > 1 and torch.equal(decoded, sound):
        return None
    if len(decodes) != 1 or not torch.equal(decoded[:, _LONGEST_FADE:], sound[:, _LONGEST_FADE:]):
        raise Unstreamable("its sound is not the output of one codec")
    fade = (sound / decoded)[:, :_LONGEST_FADE].nan_to_num(1)
    codes, config = decodes[0].codes, decodes[0].function.__self__.config  # type: ignore[attr-defined]
    size = torch.inf if codes.is_floating_point() else getattr(config, "codebook_size", torch.inf)
    for axis in range(codes.ndim):
        channels = codes.movedim(axis, -1).flatten(0, -2).cpu().double()
        for name, frames in recording.frames.items():
            if layout := _layout(name, frames, channels, codes.is_floating_point()):
                return _measured(Windows(layout, decodes[0], axis, size, fade), channels)
    raise Unstreamable("its loop does not feed back the codes that its codec decodes")


def _layout(name: str, frames: list[Tensor], channels: Tensor, scaled: bool) -> Layout | None:
    """Find each channel among the frames' elements. Latents may have been `scaled` and shifted."""
    count = min(channels.shape[1], len(frames)) - 2  # The last frames may be padding.
    if count < _FEWEST_FRAMES or len({each.shape for each in frames}) > 1:
        return None
    fed = torch.stack(frames).cpu().double().unfold(0, count, 1)  # [delay, column, frame]
    found = []
    for wanted in channels[:, :count]:
        spread = fed - fed.mean(-1, keepdim=True)
        scales = spread @ wanted / spread.square().sum(-1) if scaled else torch.ones(fed.shape[:2])
        shifts = (wanted.mean() - scales * fed.mean(-1)) * scaled
        errors = (fed * scales[..., None] + shifts[..., None] - wanted).norm(dim=-1).nan_to_num(1e9)
        delay, column = divmod(int(errors.argmin()), fed.shape[1])
        if errors.min() > scaled * 1e-5 * wanted.norm() or wanted.min() == wanted.max():
            return None
        found.append([column, delay, scales[delay, column], shifts[delay, column]])
    table = torch.tensor(found, dtype=torch.float64).T
    return Layout(name, *table[:2].long(), *table[2:])


def _measured(windows: Windows, channels: Tensor) -> Windows:
    """Find the context from the samples that other codes change, then check a window with it."""
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(channels.shape[1], (2, len(channels), 2 * _HALF), generator=generator)
    codes, others = (channels.gather(1, each) for each in picks)
    whole, is_early = windows.decode(codes), torch.arange(2 * _HALF) < _HALF
    hop = windows.hop = round(whole.shape[1] / codes.shape[1])

    def frames_changed(kept: Tensor) -> Tensor:
        changed = windows.decode(torch.where(kept, codes, others)) != whole
        return changed.any(0).nonzero() // hop

    windows.ahead = max(0, _HALF - int(frames_changed(is_early).min()))
    behind = int(frames_changed(~is_early).max()) + 1 - _HALF
    if windows.ahead > _HALF // 2:
        raise Unstreamable("its codec's sound depends on codes far ahead")
    # A recurrent codec forgets by degrees, so its context gets a margin.
    forgets = behind < _HALF // 2 and windows.example.function.__name__ != _DECODE_IN_CHUNKS
    windows.behind = 2 * max(1, behind) if forgets else torch.inf
    start, end = int(max(0, _HALF - windows.behind)), _HALF + _HALF // 4
    window = windows.decode(codes[:, start : end + windows.ahead])[:, (_HALF - start) * hop :]
    if not begins_with(window, whole[:, _HALF * hop : end * hop]):
        raise Unstreamable("its codec gives other sound for a window than for the whole")
    return windows


def begins_with(sound: Tensor, start: Tensor) -> bool:
    """Return whether `sound` begins with `start`, to within a 16-bit codec's rounding."""
    own = sound[:, : start.shape[1]]
    return own.shape == start.shape and bool((own - start).norm() <= _TOLERANCE * start.norm())
