"""Write docs/operators.md and tests/schema_versions.txt from the registry and the installed onnx.

Read the schemas that changed before committing a new schema_versions.txt.
"""

from collections import defaultdict
from pathlib import Path

from onnx import defs

from onnxkiln.frontend import experimental
from onnxkiln.ops import registry
from onnxkiln.ops.microsoft import MICROSOFT

ROOT = Path(__file__).parent.parent

# Whether an operator compiles depends on its operands' types, which the registry does not know.
HOST = {
    "CastMap",
    "DictVectorizer",
    "ImageDecoder",
    "RegexFullMatch",
    "StringConcat",
    "StringNormalizer",
    "StringSplit",
    "Tokenizer",
    "ZipMap",
}

INTRODUCTION = """\
# Operators

`python scripts/operators.py` generates this page from the operator registry.

- **Opsets**: the opsets of the domain at which a model may use the operator.
- **NumPy**: `yes` for a direct definition, `body` where the schema's function body is expanded.
- **Native**: `yes` if it compiles to C, `host` if it runs in Python between compiled parts.

Any operator runs on the host for operands that are strings or complex numbers. `session.explain()`
lists the nodes of a model that are not compiled. To add an operator, see
[custom operators](custom-operators.md).

A Loop that only appends to a sequence compiles once for all trip counts, in time and memory linear in the
elements. It may append in branches and in nested loops, and the elements may differ in their lengths.
Afterwards the sequence may be joined, counted, indexed, appended to or returned. A loop is unrolled, and
so compiled for each trip count, if its body reads the elements of the sequence that it extends, if the
elements differ in rank, or if the sequence meets SequenceErase, SequenceMap or an insertion at a position.
Past 64 iterations such a loop runs in NumPy. Sequences of strings are never native.
"""

EXPERIMENTAL = """\
## Experimental operators

Old converters wrote these in the default domain. ONNX has dropped them; they run here as in onnxruntime,
at any opset, and compile: {names}.

Before opset 9, MeanVarianceNormalization has its experimental form, with `across_channels` and
`normalize_variance`. ThresholdedRelu also runs before opset 10. MemcpyFromHost and MemcpyToHost give
their input.
"""

OPTIMISED = """\
Files that onnxruntime has optimised may also use two operators of the default domain at any opset:
LayerNormalization, whose inputs must have one type, and SimplifiedLayerNormalization, with one output.
Files saved at `ORT_ENABLE_ALL` may use `com.microsoft.nchwc`, which is not supported: save them at
`ORT_ENABLE_EXTENDED`. The operators that skl2onnx emits are described in [classical models](classical.md).

The table covers what onnxruntime's optimiser, quantisers and float16 converter write for the CPU. A QLinear
operator is its float operator between DequantizeLinear and QuantizeLinear. Results are onnxruntime's, except:

| Operator | Here | In onnxruntime 1.32 |
|---|---|---|
| Products of bytes | Sums are exact. | They can saturate on x86 without VNNI. |
| QLinearSoftmax | The output's scale is used as given. | Its reciprocal is rounded down to a whole number. |
| MatMulNBits with `g_idx` | Packed zero points are used. | They are ignored. |

Unlike Gather, GatherBlockQuantized gives zeros for an index that is out of range. DynamicQuantizeLSTM
quantises its whole input with one scale, and the batch's state with one at each step, so a row's rounding
depends on the other rows. With `sequence_lens` it can round differently from onnxruntime.

The table also covers what onnxruntime-genai's builder writes for dense Llama, Mistral, Qwen, Phi and Gemma
models. GroupQueryAttention is fastest when every row fills its past. Otherwise, and with
`sliding_window_cache`, a step rebuilds the cache. In float32 and with no mask or bias, it never reads the
value of a key that a query cannot see, so a NaN there does not reach that query. The same holds for Attention
and MultiHeadAttention.
"""

REFUSED = {
    "Attention": "`do_rotary`, `rotary_embedding_dim`, `past_present_share_buffer`, `past_sequence_length`",
    "FusedGemm": "integers",
    "GroupQueryAttention": "a quantised cache, `attention_bias` with `sliding_window_cache`, `query_seqlens`,"
    " `qk_output`, `q_norm_weight`, `k_norm_weight`; another number of new keys than of queries",
    "MatMulIntegerToFloat": "more than one `a_zero_point`",
    "MatMulNBits": "`weight_prepacked`",
    "MultiHeadAttention": "`past_sequence_length`, `cache_indirection`; `unidirectional` with several"
    " queries and another number of new keys",
    "QAttention": "`do_rotary`, `past_present_share_buffer`",
    "RotaryEmbedding": "`is_packed_batching`, a `scale` other than 1",
}


def history() -> dict[tuple[str, str], list[defs.OpSchema]]:
    """Each operator's schemas, oldest first."""
    found = defaultdict(list)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        found[schema.domain, schema.name].append(schema)
    return dict(sorted(found.items()))


def support(domain: str, name: str, opset: int) -> str | None:
    if registry.find(domain, name, opset) is not None:
        return "yes"
    schema = defs.get_schema(name, opset, domain)
    return "body" if schema.has_function or schema.has_context_dependent_function else None


def row(domain: str, name: str, first: int) -> str:
    ways = {n: support(domain, name, n) for n in range(first, registry.REVIEWED_OPSETS[domain] + 1)}
    opsets = [opset for opset, way in ways.items() if way]
    if not opsets:
        return f"| {name} | none | no | no |"
    span = f"{opsets[0]}-{opsets[-1]}" if len(opsets) > 1 else opsets[0]
    return f"| {name} | {span} | {ways[opsets[-1]]} | {'host' if name in HOST else 'yes'} |"


def microsoft() -> list[str]:
    names = sorted(name for domain, name in registry.all_operators() if domain == MICROSOFT)
    rows = [f"| {name} | {'host' if name in HOST else 'yes'} | {REFUSED.get(name, '')} |" for name in names]
    return [f"## {MICROSOFT}", "", OPTIMISED, "| Operator | Native | Refused |", "|---" * 3 + "|", *rows]


def page() -> str:
    lines, operators = [INTRODUCTION.rstrip()], history()
    for domain in registry.REVIEWED_OPSETS:
        lines += [
            "",
            f"## {domain or 'ai.onnx'}",
            "",
            "| Operator | Opsets | NumPy | Native |",
            "|---" * 4 + "|",
        ]
        lines += [
            row(*key, schemas[0].since_version) for key, schemas in operators.items() if key[0] == domain
        ]
    dropped = ", ".join(name for name in experimental.SCHEMAS if not defs.has(name))
    return "\n".join([*lines, "", EXPERIMENTAL.format(names=dropped), *microsoft()]) + "\n"


def versions() -> str:
    return "".join(
        f"{domain or 'ai.onnx'} {name} {' '.join(str(schema.since_version) for schema in schemas)}\n"
        for (domain, name), schemas in history().items()
    )


if __name__ == "__main__":
    (ROOT / "docs/operators.md").write_text(page())
    (ROOT / "tests/schema_versions.txt").write_text(versions())
