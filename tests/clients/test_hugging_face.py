"""fastembed, optimum and sentence-transformers run on onnxkiln, where there is no onnxruntime to run on.

optimum needs an older transformers than the other tests do, so these packages have a folder of their own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import _missing, model, node, normal, package

PROGRAMS = Path(__file__).with_name("programs")
TEXTS = ["the kiln is hot today", "clay", "the glaze is not dry", "hot clay", "dry today"]
WIDTH = 24


@pytest.fixture
def clients(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = Path(os.environ.get("ONNXKILN_TEST_CLIENTS", Path(sys.prefix, "clients")))
    return folder if folder.is_dir() else _missing(f"the folder {folder}, which `make clients` fills,")


def test_optimum_and_sentence_transformers_give_pytorch_s_results(clients, python_without_onnxruntime):
    package("torch")
    checked = python_without_onnxruntime(PROGRAMS / "with_optimum.py", first=[clients])
    assert checked.split() == ["embeddings", "ORTModelForCausalLM", "ORTModelForSeq2SeqLM"]


def save_encoder(folder):
    """One layer of attention, with a tokenizer."""
    tokenizers = package("tokenizers")
    words = {word: i for i, word in enumerate(["[PAD]", *sorted(set(" ".join(TEXTS).split()))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (folder / "onnx").mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 16, "pad_token": "[PAD]"}')
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("Cast", "attention_mask", "mask", to=onnx.TensorProto.FLOAT),
        node("Log", "mask", "bias"),
        node("Unsqueeze", "bias axis", "biases"),
        node("Transpose", "x", "keys", perm=[0, 2, 1]),
        node("MatMul", "x keys", "scores"),
        node("Add", "scores biases", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights x"),
    ]
    feeds = dict.fromkeys(["input_ids", "attention_mask"], np.ones((1, 1), np.int64))
    constants = {"table": normal(len(words), WIDTH) / 3, "axis": [1]}
    shapes = {name: ["batch", "tokens"] for name in feeds}
    onnx.save(model(nodes, feeds, constants=constants, shapes=shapes), folder / "onnx" / "model.onnx")


def test_fastembed_and_its_workers_give_onnxruntime_s_results(clients, python_without_onnxruntime, tmp_path):
    save_encoder(tmp_path / "encoder")
    program, arguments = PROGRAMS / "with_fastembed.py", [tmp_path / "encoder", str(WIDTH), *TEXTS]
    ours = json.loads(python_without_onnxruntime(program, "onnxkiln", *arguments, first=[clients]))
    command = [sys.executable, program, "onnxruntime", *arguments]
    theirs = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(clients)}))
    assert (ours["engine"], theirs["engine"]) == ("native: every node runs as compiled C", "")
    assert np.shape(theirs["here"]) == (len(TEXTS), WIDTH)
    for place in ("here", "workers"):
        np.testing.assert_allclose(ours[place], theirs["here"], atol=1e-5)
