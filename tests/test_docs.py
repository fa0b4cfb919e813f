"""The manual's examples run: each page's Python blocks in order, and its `onnxkiln` commands."""

import re
import shlex
from pathlib import Path

import pytest
from support import package

from onnxkiln.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (.*) -->\n)?```(python|sh)\n((?s:.*?))^```", re.MULTILINE)


def examples(page):
    return [block for block in BLOCK.findall(page.read_text()) if block[0] != "not run"]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    for name in ("examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for note, language, text in examples(page):
        if note.startswith("needs "):
            package(note.removeprefix("needs "))
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        for line in text.replace("\\\n", "").splitlines():
            if language == "sh" and line.startswith("onnxkiln "):
                main(shlex.split(line, comments=True)[1:])  # which exits unless it succeeds


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_stages_that_the_architecture_shows_are_todays(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs" / "architecture.md"
    monkeypatch.chdir(tmp_path)
    exec(examples(page)[0][2], {})
    shown = re.findall(r"<!-- emit (\w+) -->\n```text\n((?s:.*?))```", page.read_text())
    assert shown
    for stage, text in shown:
        main(["compile", "small.onnx", "--emit", stage, "--target", "avx2"])
        assert capsys.readouterr().out == text, stage
