"""Packages that were written for onnxruntime give the same answers when they import onnxkiln instead."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import package

ROOT = Path(__file__).parents[2]
FILES = {
    "README.md": "markdown",
    "Makefile": "makefile",
    "pyproject.toml": "toml",
    "benchmarks/timing.cpp": "cpp",
    "examples/digits.onnx": "onnx",
    "src/onnxkiln/runtime/jit/bridge.c": "c",
    "src/onnxkiln/session.py": "python",
}
LINES = ["The kiln is hot today", "Invoice 20481", "Upside down text"]

SUBSTITUTION = """
import sys, warnings, onnxkiln
{}
warnings.simplefilter("error", onnxkiln.FallbackWarning)
"""
REPLACING, ASSIGNING = "onnxkiln.replace_onnxruntime()", 'sys.modules["onnxruntime"] = onnxkiln'

MAGIKA = """
import json, sys, magika
client = magika.Magika()
results = client.identify_paths(sys.argv[1:])
print(json.dumps({
    "labels": [result.dl.label for result in results],
    "scores": [result.score for result in results],
    "engines": [getattr(client._onnx_session, "explain", str)()],
}))
"""

# Given the paths of its own models, rapidocr never looks for them on the network.
RAPIDOCR = """
import json, pathlib, sys, rapidocr
models = pathlib.Path(rapidocr.__file__).parent / "models"
client = rapidocr.RapidOCR(params={
    f"{stage}.model_path": str(next(models.glob(f"*_{stage.lower()}_*.onnx")))
    for stage in ("Det", "Cls", "Rec")
})
result = client(sys.argv[1])
stages = client.text_det, client.text_cls, client.text_rec
print(json.dumps({
    "texts": result.txts,
    "scores": result.scores,
    "corners": result.boxes.ravel().tolist(),
    "engines": [getattr(stage.session.session, "explain", str)() for stage in stages],
}))
"""


def answers(script, *arguments, how=REPLACING):
    """The script's answer with onnxkiln, all of it computed natively, and then with onnxruntime."""
    found = []
    for text in (SUBSTITUTION.format(how) + script, script):
        done = subprocess.run([sys.executable, "-c", text, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found.append(json.loads(done.stdout))
    assert set(found[0]["engines"]) == {"native: every node runs as compiled C"}
    return found


@pytest.mark.parametrize("how", [REPLACING, ASSIGNING])
def test_magika_identifies_files_as_it_does_with_onnxruntime(how):
    package("magika")
    ours, theirs = answers(MAGIKA, *(ROOT / name for name in FILES), how=how)
    assert ours["labels"] == theirs["labels"] == list(FILES.values())
    assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-4)


def draw(path):
    """The last line is upside down, so it can be read only if the classifier turns it."""
    images, drawing, fonts = (package(f"PIL.{name}") for name in ("Image", "ImageDraw", "ImageFont"))
    page = images.new("RGB", (480, 360), "white")
    for row, text in enumerate(LINES):
        line = images.new("RGB", (480, 120), "white")
        drawing.Draw(line).text((40, 40), text, "black", fonts.load_default(36))
        page.paste(line.rotate(180) if text == LINES[-1] else line, (0, 120 * row))
    page.save(path)


def test_rapidocr_reads_an_image_as_it_does_with_onnxruntime(tmp_path):
    package("rapidocr")
    draw(tmp_path / "page.png")
    ours, theirs = answers(RAPIDOCR, tmp_path / "page.png")
    assert ours["texts"] == theirs["texts"] == LINES
    assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-3)
    assert ours["corners"] == pytest.approx(theirs["corners"], abs=1)
