"""ImageDecoder, which runs in Python."""

import io
from functools import partial

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import UINT8, Array
from onnxkiln.errors import OperandError, UnsupportedError
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor

# Only the spec's formats: for some others, Pillow would start a program on the model's input.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@op("ImageDecoder", since=20)
def image_decoder(encoded: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    choice("pixel_format", pixel_format, *_CHANNELS)
    tn.require(encoded.rank == 1, "expected a vector of bytes, found shape {}", encoded.shape)
    channels = _CHANNELS[pixel_format]
    (image,) = tn.on_host(partial(_decode, channels=channels), [encoded], (UINT8, [None, None, channels]))
    return tn.flip(image, -1) if pixel_format == "BGR" else image


def _decode(encoded: Array, channels: int) -> Array:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError("decoding images needs Pillow; install onnxkiln's extra 'images'") from error
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            if image.mode.startswith("I;16"):  # Pillow would clip these to 255 instead of scaling them
                return np.repeat(np.atleast_3d(np.asarray(image) >> 8), channels, 2)
            return np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    except Image.DecompressionBombError as error:
        raise OperandError(f"{error} Raise PIL.Image.MAX_IMAGE_PIXELS to allow it.") from error
    except (OSError, SyntaxError, ValueError, EOFError):
        return np.empty((0, 0, channels), UINT8)  # what the spec asks for a stream that cannot be decoded
