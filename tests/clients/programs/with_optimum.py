"""Check optimum and sentence-transformers on onnxkiln against PyTorch, and print what was checked.

The models are tiny and random. With `--published` they are MiniLM, DistilGPT2 and T5-small.
"""

# ruff: noqa: E402
import sys
import tempfile
import warnings
from pathlib import Path

import onnxkiln

onnxkiln.replace_onnxruntime()

import torch
import transformers
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM
from sentence_transformers import SentenceTransformer

TEXTS = ["the kiln is hot today", "clay", "the glaze is not dry"]
PROMPTS = {"input_ids": torch.tensor([[0, 0, 5, 9], [7, 3, 8, 4]])}
PROMPTS["attention_mask"] = (PROMPTS["input_ids"] > 0).long()


def save_tiny_models(folder):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    (folder / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizerFast(str(folder / "vocab.txt")).save_pretrained(folder / "bert")
    # Large weights, or a random model repeats one token whatever its cache holds.
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.5}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    t5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    t5 |= {"decoder_start_token_id": 0, "tie_word_embeddings": False, "initializer_factor": 2.0}
    models = {
        "bert": transformers.BertModel(transformers.BertConfig(**sizes)),
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=1, **sizes)),
        "t5": transformers.T5ForConditionalGeneration(transformers.T5Config(**t5)),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    return [str(folder / name) for name in models]


def assert_native(model):
    for part in getattr(model, "parts", [model]):
        assert type(part.session) is onnxkiln.InferenceSession
        assert part.session.explain().splitlines()[0] == "native: every node runs as compiled C"


def check_embeddings(name, folder):
    expected = SentenceTransformer(name).encode(TEXTS)
    exported = SentenceTransformer(name, backend="onnx", model_kwargs={"export": True})
    exported.save_pretrained(str(folder))
    for model in (exported, SentenceTransformer(str(folder), backend="onnx")):
        torch.testing.assert_close(model.encode(TEXTS, batch_size=2), expected, atol=1e-4, rtol=1e-4)
        assert_native(model[0].auto_model)
    print("embeddings")


def generated(model, beams):
    lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
    details = {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**PROMPTS, **lengths, **details, num_beams=beams, do_sample=False, pad_token_id=0)
    return result.sequences, torch.stack(result.logits)


def check_generation(name, ort_class):
    reference, model = (
        ort_class.auto_model_class.from_pretrained(name),
        ort_class.from_pretrained(name, export=True),
    )
    for beams, binds in ((1, False), (1, True), (2, False)):
        model.use_io_binding = binds
        torch.testing.assert_close(generated(model, beams), generated(reference, beams), atol=1e-3, rtol=1e-4)
    assert_native(model)
    print(ort_class.__name__)


def main(folder):
    warnings.simplefilter("error", onnxkiln.FallbackWarning)
    published = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"]
    encoder, decoder, both = published if "--published" in sys.argv else save_tiny_models(folder)
    check_embeddings(encoder, folder / "saved")
    check_generation(decoder, ORTModelForCausalLM)
    check_generation(both, ORTModelForSeq2SeqLM)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
