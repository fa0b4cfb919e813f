import io
import runpy
import subprocess
import sys
from pathlib import Path

from support import package

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_chat_remembers_its_first_turn(tmp_path, monkeypatch, capsys):
    package("onnxruntime_genai")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-o", "model"]
    options = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "int4", "-e", "cpu"]
    options += ["--extra_options", "hf_token=false"]
    subprocess.run([*builder, *options], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(sys, "argv", ["chat.py", str(tmp_path / "model")])
    # Unless it is told, this model is as likely to begin in French, and rounding decides.
    turns = "Which city is the capital of France? Answer in one English sentence.\nAnd of Italy?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(turns))
    runpy.run_path(str(EXAMPLES / "chat.py"), run_name="__main__")
    before, paris, after = capsys.readouterr().out.partition("Paris")
    assert paris and "Rome" in after and "Rome" not in before


def test_the_audio_s_blocks_equal_one_run(capsys):
    runpy.run_path(str(EXAMPLES / "streaming_audio.py"), run_name="__main__")
    assert "the same 16,000 samples" in capsys.readouterr().out
