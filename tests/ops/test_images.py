import io
import sys

import numpy as np
import pytest
from PIL import Image
from support import check, model, node

import onnxkiln
from onnxkiln.errors import UnsupportedError

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)


def encoded(pixels, kind="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return np.frombuffer(stream.getvalue(), np.uint8)


@pytest.mark.parametrize(
    ("pixels", "layout", "expected"),
    [
        (PIXELS, "BGR", PIXELS[..., 2::-1]),
        (PIXELS[..., 0], "RGB", PIXELS[..., [0, 0, 0]]),
        (PIXELS[..., 0].astype(np.uint16) * 257, "Grayscale", PIXELS[..., :1]),
    ],
)
def test_any_channels_and_depth_become_the_pixel_format(pixels, layout, expected):
    feeds = {"x": encoded(pixels)}
    check(model([node("ImageDecoder", "x", pixel_format=layout)], feeds), feeds, [expected])


@pytest.mark.parametrize("stream", [encoded(PIXELS)[:80], encoded(PIXELS, "GIF"), np.zeros(0, np.uint8)])
def test_a_stream_that_cannot_be_decoded_gives_an_empty_image(stream):
    feeds = {"x": stream}
    check(model([node("ImageDecoder", "x")], feeds), feeds, [np.empty((0, 0, 3), np.uint8)])


def test_without_pillow_the_error_names_the_extra(monkeypatch):
    feeds = {"x": encoded(PIXELS)}
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(UnsupportedError, match=r"extra 'images'"):
        onnxkiln.InferenceSession(model([node("ImageDecoder", "x")], feeds), engine="numpy").run(None, feeds)
