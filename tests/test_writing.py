import os
import stat

import numpy as np
import onnx
import pytest
from support import model, node, normal

import onnxkiln
from onnxkiln.base.writing import drafted
from onnxkiln.cli import main


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model([node("Neg", "x")], {"x": normal(1, 1)}, shapes={"x": ["n", 1]}), "net.onnx")
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run net.onnx --random --engine numpy -o out.npz", "out.npz"),
        ("profile net.onnx --random --engine numpy --trace out.json", "out.json"),
        ("inspect net.onnx --html out.html", "out.html"),
        ("inspect net.onnx --dot out.dot", "out.dot"),
        ("compile net.onnx -o .", "net.c"),
        ("compile net.onnx -o . --to python", "net.py"),
    ],
)
def test_a_replaced_file_keeps_its_mode(tmp_path, command, name, mode):
    (path := tmp_path / name).touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    main(command.split())
    assert path.stat().st_size > 0
    assert path.stat().st_mtime > 0
    assert mode_of(path) == mode


def test_replaced_scores_keep_their_mode(tmp_path):
    pytest.importorskip("pyarrow")
    np.savetxt("in.csv", [1.5], header="x", comments="")
    (path := tmp_path / "out.csv").touch(0o600)
    onnxkiln.score("net.onnx", "in.csv", path)
    assert "-1.5" in path.read_text()
    assert mode_of(path) == 0o600


def test_a_draft_is_out_of_reach_and_a_new_file_follows_the_umask(tmp_path):
    with drafted(path := tmp_path / "new") as draft:
        draft.write_text("secret")
        assert mode_of(draft.parent) == 0o700
    assert mode_of(path) == 0o644


@pytest.mark.skipif(os.getuid() != 0, reason="only root may give files away")
@pytest.mark.parametrize("may_change_group", [True, False])
def test_another_group_does_not_gain_the_old_one_s_rights(tmp_path, monkeypatch, may_change_group):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "old").touch(0o640)
    os.chown(path, 123, 456)
    if not may_change_group:
        monkeypatch.setattr(os, "chown", refuse)
    with drafted(path) as draft:
        draft.write_text("secret")
    expected = (123, 456, 0o640) if may_change_group else (0, os.getgid(), 0o600)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == expected
