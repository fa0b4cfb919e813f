"""Published PyTorch models, each as a module over plain tensors, and their export with dynamic sizes."""

import re

import huggingface_hub
import safetensors.torch
import torch
import transformers


class Call(torch.nn.Module):
    """Exporters want tensors in and out, where transformers has keywords and caches."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def tokens(*shape):
    return torch.randint(1000, shape)


def cache_of(past):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
        cache.update(keys, values, layer)
    return cache


def cached(layers, heads):
    """The inputs and the outputs' names for a cache of keys and values."""
    names = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    inputs = {f"past.{name}": (torch.randn(2, heads, 5, 64), {0: "batch", 2: "past"}) for name in names}
    return inputs, [f"present.{name}" for name in names]


def tensors_of(cache):
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


# Each of these gives a module, an example and the dynamic axes for each input, and the outputs' names.


def gpt2():
    def step(model, ids, mask, *past):
        result = model(input_ids=ids, attention_mask=mask, past_key_values=cache_of(past), use_cache=True)
        return result.logits, *tensors_of(result.past_key_values)

    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    past, present = cached(model.config.n_layer, model.config.n_head)
    inputs = {
        "ids": (tokens(2, 3), {0: "batch", 1: "length"}),
        "mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
    }
    return Call(model, step), inputs | past, ["logits", *present]


def whisper():
    return transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def whisper_encoder():
    module = Call(whisper().model.encoder, lambda model, mel: model(mel).last_hidden_state)
    return module, {"mel": (torch.randn(2, 80, 3000), {0: "batch"})}, ["audio"]


def whisper_decoder():
    def decode(model, ids, audio):
        # With use_cache=False, transformers calls torch.diff, which the older exporter lacks.
        return model(decoder_input_ids=ids, encoder_outputs=(audio,), use_cache=True).logits

    inputs = {
        "ids": (tokens(2, 3), {0: "batch", 1: "length"}),
        "audio": (torch.randn(2, 100, 384), {0: "batch", 1: "frames"}),
    }
    return Call(whisper(), decode), inputs, ["logits"]


def vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    module = Call(model, lambda model, pixels: model(pixels).logits)
    return module, {"pixels": (torch.randn(2, 3, 224, 224), {0: "batch"})}, ["logits"]


# From the names of timm's ResNet to those of transformers' own, which needs no torchvision.
RESNET_NAMES = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"\.layer(\d)\.": lambda found: f".encoder.stages.{int(found[1]) - 1}.layers.",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def detr():
    def renamed(name):
        for pattern, replacement in RESNET_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    def detect(model, pixels):
        result = model(pixels)
        return result.logits, result.pred_boxes

    repository = "facebook/detr-resnet-50"
    weights = safetensors.torch.load_file(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    config = transformers.DetrConfig.from_pretrained(repository)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict={renamed(k): x for k, x in weights.items()}, output_loading_info=True
    )
    assert not report["missing_keys"], report
    inputs = {"pixels": (torch.randn(2, 3, 160, 224), {0: "batch", 2: "height", 3: "width"})}
    return Call(model, detect), inputs, ["logits", "boxes"]


def export(module, inputs, outputs, path, *, dynamo):
    torch.set_num_threads(1)
    examples, axes = zip(*inputs.values())
    sizes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": dict(zip(inputs, axes))}
    torch.onnx.export(
        module.eval(),
        examples,
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **sizes,
    )
