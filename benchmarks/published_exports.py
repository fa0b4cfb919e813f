"""PyTorch models, each as a module over plain tensors, and their export with dynamic sizes."""

import itertools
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


def whisper_step():
    """The decoder with its cache. The keys and values of the audio are computed once, and fed each time."""

    def step(model, ids, *past):
        caches = transformers.EncoderDecoderCache(
            cache_of(past[: len(past) // 2]), cache_of(past[len(past) // 2 :])
        )
        audio = torch.zeros(len(ids), past[-1].shape[2], model.config.d_model)
        result = model(
            decoder_input_ids=ids, encoder_outputs=(audio,), past_key_values=caches, use_cache=True
        )
        return result.logits, *tensors_of(result.past_key_values.self_attention_cache)

    model = whisper()
    past, present = cached(model.config.decoder_layers, heads := model.config.decoder_attention_heads)
    heard = {
        name.replace("past", "audio"): (torch.randn(2, heads, 100, 64), {0: "batch", 2: "frames"})
        for name in past
    }
    return (
        Call(model, step),
        {"ids": (tokens(2, 3), {0: "batch", 1: "length"})} | past | heard,
        ["logits", *present],
    )


def vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    module = Call(model, lambda model, pixels: model(pixels).logits)
    return module, {"pixels": (torch.randn(2, 3, 224, 224), {0: "batch"})}, ["logits"]


def distilbert():
    model = transformers.DistilBertModel.from_pretrained("distilbert/distilbert-base-uncased")
    axes = {0: "batch", 1: "length"}
    inputs = {"ids": (tokens(2, 9), axes), "mask": (torch.ones(2, 9, dtype=torch.int64), axes)}
    return Call(model, lambda model, ids, mask: model(ids, mask).last_hidden_state), inputs, ["states"]


def mobilenet():
    """MobileNetV2 with seeded weights, scaled so that the activations do not fade into subnormal numbers."""
    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(layer.bias, std=0.1)
    module = Call(model, lambda model, pixels: model(pixels).logits)
    return module, {"pixels": (torch.randn(2, 3, 224, 224), {0: "batch"})}, ["logits"]


def autoencoder():
    """For signals of two channels, with seeded weights."""
    torch.manual_seed(0)
    nn, layers = torch.nn, []
    for kind, widths in ((nn.Conv1d, (2, 16, 32, 64)), (nn.ConvTranspose1d, (64, 32, 16, 8))):
        for before, after in itertools.pairwise(widths):
            layers += [kind(before, after, 4, 2, 1), nn.InstanceNorm1d(after, affine=True), nn.ELU()]
    module = Call(nn.Sequential(*layers, nn.Conv1d(8, 2, 3, padding=1)), lambda model, x: model(x))
    return module, {"x": (torch.randn(2, 2, 1024), {0: "batch"})}, ["y"]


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
