"""Decoding image files."""

from io import BytesIO

import numpy as np
import torch
from torch import Tensor

from ..base import Op, check_choice, op

# The standard's list. Some of pillow's other decoders start outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@op
class ImageDecoder(Op):
    """Needs pillow. A stream that cannot be decoded gives an empty image, as the standard says."""

    pixel_format: str = "RGB"
    reads_data = True

    def __post_init__(self) -> None:
        check_choice("pixel_format", self.pixel_format, "RGB", "BGR", "Grayscale")

    def forward(self, encoded_stream: Tensor) -> Tensor:
        from PIL import Image

        is_grey = self.pixel_format == "Grayscale"
        stream = BytesIO(encoded_stream.cpu().numpy().tobytes())
        try:
            image: Image.Image = Image.open(stream, formats=_FORMATS)
            if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
                # pillow would clip 16-bit greys, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.array(image.convert("L" if is_grey else "RGB")))
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
            return encoded_stream.new_empty(0, 0, 1 if is_grey else 3)
        decoded = torch.from_numpy(pixels).to(encoded_stream.device)
        return decoded.flip(2) if self.pixel_format == "BGR" else decoded
