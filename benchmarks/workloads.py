"""The networks that are timed, and their inputs.

The small ones are in models/. ResNet-50 is its exported graph with seeded weights, and the published
models are downloaded on first use. Those of published_exports.py are exported from PyTorch, once.
"""

import math
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from networks import worker

HERE = Path(__file__).parent
DOWNLOADS = HERE.parent / "build" / "models"
RANDOM = np.random.default_rng(0)
EXPORTERS = {"dynamo": True, "script": False}


class ExportError(Exception):
    """PyTorch could not write the model."""


def shipped(name):
    return lambda: HERE / "models" / f"{name}.onnx"


def from_hub(repository, file):
    def path():
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(repository, file))

    return path


def made_once(name, write):
    def path():
        if not (target := DOWNLOADS / f"{name}.onnx").exists():
            DOWNLOADS.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                shutil.move(write(Path(scratch)), target)
        return target

    return path


def from_package(requirement, member):
    def unpack(scratch):
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", requirement], cwd=scratch, check=True
        )
        (wheel,) = scratch.glob("*.whl")
        return zipfile.ZipFile(wheel).extract(member, scratch)

    return made_once(requirement.replace("==", "-"), unpack)


def export(name, dynamo, path):
    """In a worker, so that PyTorch's memory, threads and chatter stay out of the measurements."""
    import published_exports

    sys.stdout = sys.stderr
    module, inputs, outputs = getattr(published_exports, name)()
    try:
        published_exports.export(module, inputs, outputs, path, dynamo=dynamo)
    except Exception as error:
        raise ExportError(type(error).__name__) from error


def exported(name, exporter):
    def write(scratch):
        with worker() as process:
            process.submit(export, name, EXPORTERS[exporter], scratch / "model.onnx").result()
        return scratch / "model.onnx"

    return made_once(f"{name}-{exporter}", write)


def fill_resnet(scratch):
    import onnx

    model = onnx.load_from_string((HERE / "models" / "resnet50.skeleton").read_bytes())
    for weight in model.graph.initializer:
        fan_in = math.prod(weight.dims[1:]) if weight.dims[1:] else 100
        weight.raw_data = (noise(*weight.dims) / np.float32(math.sqrt(fan_in))).tobytes()
    onnx.save(model, scratch / "filled.onnx")
    return scratch / "filled.onnx"


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def sentences(count, length):
    ids = RANDOM.integers(2000, 25000, (count, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


MINILM = "Xenova/all-MiniLM-L6-v2"

# For each name: the model, its feeds, and the error allowed relative to the largest output.
WORKLOADS = {
    "MLP, 1 row": (shipped("mlp"), {"x": noise(1, 16)}, 1e-4),
    "MLP, 37 rows": (shipped("mlp"), {"x": noise(37, 16)}, 1e-4),
    "MLP, 1,024 rows": (shipped("mlp"), {"x": noise(1024, 16)}, 1e-4),
    "CNN, 28x28": (shipped("cnn"), {"x": noise(1, 1, 28, 28)}, 1e-4),
    "LSTM, 20 steps": (shipped("lstm"), {"x": noise(1, 20, 16)}, 1e-4),
    "Graph network": (shipped("gnn"), {"x": noise(100, 8), "edges": RANDOM.integers(0, 100, (2, 500))}, 1e-4),
    "Set transformer": (shipped("set_transformer"), {"x": noise(1, 30, 17)}, 1e-4),
    "Loop with If": (shipped("loop_if"), {"x": noise(1, 32), "steps": np.array(50)}, 1e-4),
    "Silero VAD": (
        from_package("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
        {"input": noise(1, 576) / 10, "state": noise(2, 1, 128) / 10, "sr": np.array(16000)},
        1e-4,
    ),
    "GAN, 2-D": (shipped("gan2d"), {"x": noise(1, 32)}, 1e-4),
    "GAN, 3-D": (shipped("gan3d"), {"x": noise(1, 32)}, 1e-4),
    "U-Net, 128x128": (shipped("unet"), {"x": noise(1, 3, 128, 128)}, 1e-4),
    "U-Net, 3 of 76x52": (shipped("unet"), {"x": noise(3, 3, 76, 52)}, 1e-4),
    "Piper TTS": (
        from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {
            "input": RANDOM.integers(1, 100, (1, 60)),
            "input_lengths": np.array([60]),
            "scales": np.float32([0, 1, 0]),
        },
        2e-3,
    ),
    "ResNet-50": (made_once("resnet50", fill_resnet), {"x": noise(1, 3, 224, 224)}, 1e-4),
    "MiniLM, 16 tokens": (from_hub(MINILM, "onnx/model.onnx"), sentences(1, 16), 1e-4),
    "MiniLM, 8 of 128": (from_hub(MINILM, "onnx/model.onnx"), sentences(8, 128), 1e-4),
    "MiniLM int8, 128": (from_hub(MINILM, "onnx/model_quantized.onnx"), sentences(1, 128), 8e-2),
    "PP-OCR detector": (
        from_package("rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx"),
        {"x": noise(1, 3, 480, 640)},
        1e-2,
    ),
    "Magika": (
        from_package("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
        {"bytes": RANDOM.integers(0, 256, (1, 2048), np.int32)},
        1e-4,
    ),
    "Autoencoder, 1-D": (exported("autoencoder", "dynamo"), {"x": noise(1, 2, 1024)}, 1e-4),
    "MobileNetV2": (exported("mobilenet", "dynamo"), {"pixels": noise(1, 3, 224, 224)}, 1e-4),
    "ViT-base": (exported("vit", "dynamo"), {"pixels": noise(1, 3, 224, 224)}, 1e-4),
    "DistilBERT, 128 tokens": (
        exported("distilbert", "dynamo"),
        {"ids": RANDOM.integers(2000, 25000, (1, 128)), "mask": np.ones((1, 128), np.int64)},
        1e-4,
    ),
}

# The smaller of the two batches at which scaling is measured.
BATCHED = {
    "MLP, 1,024 rows": 10_000,
    "CNN, 28x28": 50,
    "LSTM, 20 steps": 50,
    "Set transformer": 20,
    "GAN, 2-D": 10,
    "U-Net, 128x128": 1,
    "ResNet-50": 1,
    "MiniLM, 8 of 128": 1,
    "PP-OCR detector": 1,
}
