import sys

import numpy as np
import pytest
from support import assert_same, package

import onnxkiln


@pytest.fixture(scope="module")
def torch():
    return package("torch")


@pytest.fixture(scope="module")
def net(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 3)

        def forward(self, x, scale):
            return torch.tanh(self.layer(x)) * scale

    torch.manual_seed(0)
    return Net().eval()


def assert_matches(session, torch, net):
    x, scale = torch.randn(7, 4), torch.randn(3)
    results = session.run(None, {"x": x.numpy(), "scale": scale.numpy()})
    assert_same(results, [net(x, scale).detach().numpy()], atol=1e-5)


def test_a_module_runs_at_other_sizes_than_its_example(torch, net):
    example, shapes = {"x": torch.randn(2, 4), "scale": torch.ones(3)}, {"x": {0: "batch"}, "scale": None}
    session = onnxkiln.InferenceSession(net, engine="native", example_inputs=example, dynamic_shapes=shapes)
    assert session.get_inputs()[0].shape == ["batch", 4]
    assert_matches(session, torch, net)


def test_a_pt2_file_runs_and_exports(torch, net, tmp_path):
    example = torch.randn(7, 4), torch.ones(3)
    torch.export.save(torch.export.export(net, example), tmp_path / "tiny.pt2")
    assert_matches(onnxkiln.InferenceSession(tmp_path / "tiny.pt2"), torch, net)
    assert onnxkiln.export(tmp_path / "tiny.pt2", tmp_path, verify=True)[0].name == "tiny.h"
    assert onnxkiln.export(net, tmp_path, example_inputs=example, verify=True)[0].name == "model.h"


def test_what_pytorch_cannot_take_is_refused(torch, net, tmp_path):
    with pytest.raises(onnxkiln.InputError, match="example_inputs must be given"):
        onnxkiln.InferenceSession(net)
    with pytest.raises(onnxkiln.ModelError, match="cannot turn the Net into ONNX"):
        onnxkiln.InferenceSession(net, example_inputs=(torch.randn(2, 5), np.ones(3)))
    (tmp_path / "cut.pt2").write_bytes(b"PK")
    with pytest.raises(onnxkiln.ModelError, match=r"cannot turn .*cut\.pt2"):
        onnxkiln.InferenceSession(tmp_path / "cut.pt2")


def test_without_pytorch_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(onnxkiln.ModelError, match="extra 'torch'"):
        onnxkiln.InferenceSession("net.pt2")
