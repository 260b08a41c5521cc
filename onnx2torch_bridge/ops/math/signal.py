"""Fourier transforms, windows and the mel scale. ONNX keeps complex parts on a last axis."""

from math import floor, log10, pi

import torch
from torch import Tensor

from ..base import Fixed, HostFloat, HostInt, Op, Placed, op
from ..dtypes import FLOAT
from ..precision import has_float64, with_float64
from ..vision.interpolation import working_dtype


def _numbers(parts: Tensor) -> Tensor:
    """Real or complex, and at least single precision, which torch's transforms need."""
    if parts.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis has size {parts.shape[-1]}, but must have 1 or 2")
    wide = parts.to(working_dtype(parts.dtype)).unbind(-1)
    return wide[0] if len(wide) == 1 else torch.complex(*wide)


def _transform(x: Tensor, length: int, dim: int, *, inverse: bool, onesided: bool) -> Tensor:
    """Returns parts."""
    if x.numel() == 0:  # MKL refuses these.
        shape = list(x.shape)
        shape[dim] = length // 2 + 1 if onesided and not inverse else length
        return x.real.new_zeros(*shape, 1 if onesided and inverse else 2)
    if onesided and inverse:
        signal: Tensor = torch.fft.irfft(x, length, dim)
        return signal.unsqueeze(-1)
    function = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    spectrum = function(x, length, dim)
    if spectrum.requires_grad:  # view_as_real's backward refuses a gradient at an odd offset.
        return torch.stack((spectrum.real, spectrum.imag), -1)
    return torch.view_as_real(spectrum.resolve_conj())


@op
class DFT(Op):
    inverse: int = 0
    onesided: int = 0

    def forward(
        self, input: Tensor, dft_length: HostInt | None = None, axis: HostInt | None = None
    ) -> Tensor:
        x, axis = _numbers(input), -2 if axis is None else axis
        if axis == -1 or not -input.ndim <= axis < x.ndim:
            raise ValueError(f"axis {axis} is not a signal axis of an input of rank {input.ndim}")
        inverse, onesided, dim = bool(self.inverse), bool(self.onesided), axis % input.ndim
        if onesided and x.is_complex() != inverse:
            raise ValueError("onesided takes a real signal, or with inverse a complex spectrum")
        if dft_length is None:
            dft_length = 2 * (x.shape[dim] - 1) if onesided and inverse else x.shape[dim]
        return _transform(x, dft_length, dim, inverse=inverse, onesided=onesided).to(input.dtype)


@op
class STFT(Op):
    onesided: int = 1

    def forward(
        self,
        signal: Tensor,
        frame_step: HostInt,
        window: Fixed | None = None,
        frame_length: HostInt | None = None,
    ) -> Tensor:
        return with_float64(self._spectra, signal, frame_step, window, frame_length)

    def _spectra(
        self, signal: Tensor, frame_step: int, window: Tensor | None, frame_length: int | None
    ) -> Tensor:
        # torch's exporter leaves out the last axis of a real signal.
        parts = signal.unsqueeze(2) if signal.ndim == 2 else signal
        # float32 rounds a steady frame's faint bins to 0, and vocoders divide by them for a phase.
        x = _numbers(parts.double())
        if frame_length is None:
            frame_length = x.shape[1] if window is None else window.shape[0]
        frames = x.unfold(1, frame_length, frame_step)
        if window is not None:
            if window.shape != (frame_length,):
                raise ValueError(f"window has shape {list(window.shape)}, not [{frame_length}]")
            frames = frames * window
        halves = bool(self.onesided) and not x.is_complex()
        spectra = _transform(frames, frame_length, 2, inverse=False, onesided=halves)
        if self.onesided and not halves:
            spectra = spectra[:, :, : frame_length // 2 + 1]
        return spectra.to(signal.dtype)


class _Table(Placed):
    """Works in float64, and gives `output_datatype`."""

    output_datatype: int = FLOAT

    def __post_init__(self) -> None:
        self.place(self.output_datatype)

    def count(self, size: int) -> Tensor:
        device = self.anchor.device if has_float64(self.anchor.device) else "cpu"
        return torch.arange(size, dtype=torch.float64, device=device)

    def cast(self, values: Tensor) -> Tensor:
        # By way of float32, a peak that is a hair under 1 is not truncated to 0.
        table = values if self.made_dtype.is_floating_point else values.float()
        return table.to(self.made_dtype).to(self.anchor.device)


class _Window(_Table):
    periodic: int = 1

    def phases(self, size: int) -> Tensor:
        return self.count(size) * (2 * pi) / (size if self.periodic else size - 1)


@op
class HannWindow(_Window):
    def forward(self, size: HostInt) -> Tensor:
        return self.cast(0.5 - 0.5 * self.phases(size).cos())


@op
class HammingWindow(_Window):
    alpha: float = 0.54
    beta: float = 0.46

    def forward(self, size: HostInt) -> Tensor:
        return self.cast(self.alpha - self.beta * self.phases(size).cos())


@op
class BlackmanWindow(_Window):
    def forward(self, size: HostInt) -> Tensor:
        phases = self.phases(size)
        return self.cast(0.42 - 0.5 * phases.cos() + 0.08 * (2 * phases).cos())


@op
class MelWeightMatrix(_Table):
    """The triangles' corners fall on whole bins, placed as in onnxruntime and onnx.reference."""

    def forward(
        self,
        num_mel_bins: HostInt,
        dft_length: HostInt,
        sample_rate: HostInt,
        lower_edge_hertz: HostFloat,
        upper_edge_hertz: HostFloat,
    ) -> Tensor:
        bins, edges = dft_length // 2 + 1, (lower_edge_hertz, upper_edge_hertz)
        if not all(0 <= floor((dft_length + 1) * edge / sample_rate) < bins for edge in edges):
            raise ValueError(f"the edges {edges} must be from 0 to half of the sample rate")
        lowest, highest = (2595 * log10(1 + edge / 700) for edge in edges)
        mels = lowest + self.count(num_mel_bins + 2) * ((highest - lowest) / (num_mel_bins + 2))
        hertz = 700 * (10 ** (mels / 2595) - 1)
        corners = ((dft_length + 1) * hertz / sample_rate).floor()
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        distance = self.count(bins)[:, None] - peak
        width = torch.where(distance < 0, peak - left, right - peak).clamp(min=1)
        return self.cast((1 - distance.abs() / width).clamp(min=0))
