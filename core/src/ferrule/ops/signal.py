"""Fourier transforms and windows."""

from __future__ import annotations

import math

import numpy as np

from ferrule.graph import Builder, Checker, Dim, DType, TensorType, Value, dims, le
from ferrule.graph.rules import composite, type_rule
from ferrule.ops.common import FLOATS, cast, positions, reshape, widen, with_size

# Up to this frame length, a matrix product stands in for the FFT, and the transform stays in compiled code.
_LONGEST_PRODUCT = 1024
# Up to this one, sums are in float64. Vocoders take the phase of such frames as Atan(imaginary / real), and in float32
# a faint bin cancels to 0 / 0.
_LONGEST_PRECISE = 32


def _size(check: Checker, value: Value, least: int) -> Dim:
    check.single(value)
    (size,) = check.dims(value)
    check.require(le(least, size), "'{}' is {}, but must be at least {}", value.name, size, least)
    return size


@type_rule("DFT")
def dft_type(
    check: Checker,
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> TensorType:
    if axis is not None:
        check.single(axis)
    index = check.axis(-2 if axis is None else check.ints(axis)[0], x.rank)
    parts = check.concrete(x.shape[-1])
    to_real = inverse and onesided
    if index == x.rank - 1 or parts not in (1, 2):
        check.fail("the last axis must hold a real part, or a real and an imaginary one, and cannot be transformed")
    usual = 2 * (x.shape[index] - 1) if to_real else x.shape[index]
    length = usual if dft_length is None else _size(check, dft_length, 1)
    check.require(le(1, length), "the signal in the shape {} is too short", x.shape)
    shape = with_size(x.shape[:-1], index, length // 2 + 1 if onesided and not inverse else length)
    return TensorType(check.dtype(x, among=FLOATS), [*shape, 1 if to_real else 2])


@composite("STFT")
def stft(
    g: Builder,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    check = g.check
    check.dtype(signal, window, among=FLOATS)
    batch, samples, *last = check.rank(signal, 2, 3)  # PyTorch's exporter leaves out the last axis of a real signal.
    x = reshape(g, widen(g, signal), [batch, samples, *(last or [1])])
    step = _size(check, frame_step, 1)
    length = samples if window is None else check.rank(window, 1)[0]
    length = length if frame_length is None else _size(check, frame_length, 1)
    check.require(le(length, samples), "a frame of {} does not fit in a signal of {}", length, samples)
    count = dims.floordiv(samples - length, step) + 1
    frames = g.Gather(x, positions(g, count, 0, 2) * step + positions(g, length), axis=1)
    is_precise = isinstance(length, int) and length <= _LONGEST_PRECISE
    frames = cast(g, frames, DType.DOUBLE) if is_precise else frames
    if window is not None:
        check.shape(window, length)
        frames = frames * reshape(g, cast(g, window, frames.dtype), [length, 1])
    if not isinstance(length, int) or not 0 < length <= _LONGEST_PRODUCT or x.shape[2] != 1:
        return cast(g, g.DFT(frames, onesided=onesided), signal.dtype)
    basis = (np.fft.rfft if onesided else np.fft.fft)(np.eye(length))
    matrix = g.constant(np.ascontiguousarray(basis).view(np.float64), frames.dtype)
    if is_precise:  # No compiled MatMul takes float64.
        spectra = g.ReduceSum(frames * matrix, [2], keepdims=0)
    else:
        spectra = reshape(g, frames, [batch, count, length]) @ matrix
    return cast(g, reshape(g, spectra, [batch, count, basis.shape[1], 2]), signal.dtype)


def _cosine_window(g: Builder, size: Value, periodic: int, output_datatype: int, *terms: float) -> Value:
    length = _size(g.check, size, 0)
    angle = cast(g, positions(g, length), DType.DOUBLE) * (2 * math.pi) / (length if periodic else length - 1)
    y = g.constant(terms[0], DType.DOUBLE)
    for harmonic, factor in enumerate(terms[1:], 1):
        y = y + g.Cos(angle * harmonic) * factor
    return cast(g, y, g.check.element_type(output_datatype))


@composite("HannWindow")
def hann_window(g: Builder, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_window(g, size, periodic, output_datatype, 0.5, -0.5)


@composite("HammingWindow")
def hamming_window(
    g: Builder, size: Value, *, periodic: int = 1, output_datatype: int = 1, alpha: float = 0.54, beta: float = 0.46
) -> Value:
    return _cosine_window(g, size, periodic, output_datatype, alpha, -beta)


@composite("BlackmanWindow")
def blackman_window(g: Builder, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_window(g, size, periodic, output_datatype, 0.42, -0.5, 0.08)


@composite("MelWeightMatrix")
def mel_weight_matrix(
    g: Builder,
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    bands, length, rate = (_size(g.check, value, 1) for value in (num_mel_bins, dft_length, sample_rate))
    # The mel scale is a multiple of log(1 + f / 700), and the multiple cancels.
    low, high = (
        g.Log1p(reshape(g, cast(g, edge, DType.DOUBLE), []) / 700) for edge in (lower_edge_hertz, upper_edge_hertz)
    )
    band, row = (cast(g, x, DType.DOUBLE) for x in (positions(g, bands), positions(g, length // 2 + 1, 0, 2)))
    left, centre, right = (
        g.Floor(g.Expm1(low + (band + i) * (high - low) / (bands + 2)) * 700 * (length + 1) / rate) for i in range(3)
    )
    slope = g.Where(g.Less(row, centre), (row - left) / (centre - left), (right - row) / (right - centre))
    return cast(g, g.Where(g.Equal(row, centre), 1, g.Max(slope, 0)), g.check.element_type(output_datatype))
