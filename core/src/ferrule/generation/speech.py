"""Whisper's inputs: a log-mel spectrogram of the sound, and the tokens that name its language and the task."""

from __future__ import annotations

import functools
import os
import wave
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule.generation.settings import Settings
from ferrule.graph import Array

RATE = 16_000
SECONDS = 30
_WINDOW = 400
_HOP = 160
_DECADES = 8  # Of power below the loudest that are kept.
_CONVERT = "Convert it with `ffmpeg -i IN -ar 16000 -ac 1 OUT.wav`."


def samples_of(sound: Any) -> Array:
    """From a WAV file, or from floats at 16 kHz."""
    samples = _read_wav(os.fspath(sound)) if isinstance(sound, str | os.PathLike) else np.asarray(sound)
    if samples.ndim != 1 or samples.dtype.kind != "f" or not np.isfinite(samples).all():
        raise InvalidArgument("this model takes sound: a WAV file, or one channel of finite floats at 16 kHz")
    _check_duration(len(samples) / RATE)
    return samples


def _check_duration(seconds: float) -> None:
    if not 0 < seconds <= SECONDS:
        raise InvalidArgument(
            f"the sound lasts {seconds:.1f} s, and the model hears up to {SECONDS}. Split it at pauses."
        )


def _read_wav(path: str) -> Array:
    try:
        with wave.open(path) as file:
            channels, width, rate = file.getparams()[:3]
            _check_duration(file.getnframes() / max(rate, 1))
            data = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
    except OSError as error:
        raise NoSuchFile(f"this model takes sound, and '{path[:200]}' cannot be read: {error.strerror}") from None
    except (wave.Error, EOFError) as error:
        raise InvalidArgument(
            f"'{path}' is no WAV file of integers ({error or 'it is cut short'}). {_CONVERT}"
        ) from None
    frames = data[: len(data) - len(data) % (width * channels)].reshape(-1, channels, width)
    if not len(frames):
        raise InvalidArgument(f"'{path}' is cut short: it holds no sound")
    highest = frames[..., -1] - 128.0 if width == 1 else frames[..., -1].view(np.int8)
    mono = ((highest + frames[..., :-1] @ 256.0 ** np.arange(1 - width, 0)) / 128).mean(axis=1)
    count = max(round(len(mono) * RATE / rate), 1)
    return mono if rate == RATE else np.fft.irfft(np.fft.rfft(mono), count) * (count / len(mono))


@functools.cache
def _mel_filters(bands: int) -> Array:
    """Slaney's scale: 15 even steps up to 1 kHz, and 27 for each factor of 6.4 above. Each triangle has one area."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / RATE)
    return np.array(
        [np.interp(hertz, corners[n : n + 3], [0, 2 / (corners[n + 2] - corners[n]), 0]) for n in range(bands)]
    )


def features(samples: Array, bands: int) -> Array:
    whole = np.pad(np.pad(samples, (0, RATE * SECONDS - len(samples))), _WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(whole, _WINDOW)[::_HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(bands) @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - _DECADES) + 4) / 4


def task_tokens(
    vocabulary: Mapping[str, int], settings: Settings, is_multilingual: bool, first_logits: Callable[[int], Array]
) -> list[int]:
    start = vocabulary["<|startoftranscript|>"]
    if not is_multilingual:
        if settings.translate or settings.language not in (None, "en"):
            raise InvalidArgument("this model knows only English")
        return [start, vocabulary["<|notimestamps|>"]]
    languages = {name[2:-2]: token for name, token in vocabulary.items() if start < token < vocabulary["<|translate|>"]}
    if settings.language is None:
        language = max(languages.values(), key=first_logits(start).__getitem__)
    elif (known := languages.get(settings.language.lower())) is None:
        raise InvalidArgument(f"language is {settings.language!r}, but must be one of {' '.join(sorted(languages))}")
    else:
        language = known
    task = "<|translate|>" if settings.translate else "<|transcribe|>"
    return [start, language, vocabulary[task], vocabulary["<|notimestamps|>"]]
