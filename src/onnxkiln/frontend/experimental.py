"""Schemas for the experimental operators that ONNX has dropped, and that onnxruntime still runs."""

from collections.abc import Sequence

from onnx.defs import OpSchema

_Formal, _Kind = OpSchema.FormalParameter, OpSchema.AttrType
_FLOATS = [f"tensor({name})" for name in ("float16", "bfloat16", "float", "double")]
_INTEGERS = [f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def _schema(name: str, required: Sequence[str] = (), **attributes: OpSchema.AttrType) -> OpSchema:
    """Of an operator from one float tensor to another."""
    return OpSchema(
        name,
        "",
        1,
        inputs=[_Formal("input", "T")],
        outputs=[_Formal("output", "T")],
        type_constraints=[("T", _FLOATS, "")],
        attributes=[
            OpSchema.Attribute(key, kind, required=key in required) for key, kind in attributes.items()
        ],
    )


_DYNAMIC_SLICE = OpSchema(
    "DynamicSlice",
    "",
    1,
    inputs=[
        _Formal("data", "T"),
        _Formal("starts", "Tind"),
        _Formal("ends", "Tind"),
        _Formal("axes", "Tind", param_option=OpSchema.FormalParameterOption.Optional),
    ],
    outputs=[_Formal("output", "T")],
    type_constraints=[
        ("T", [*_FLOATS, *_INTEGERS, "tensor(bool)", "tensor(string)"], ""),
        ("Tind", ["tensor(int32)", "tensor(int64)"], ""),
    ],
)

SCHEMAS = {
    schema.name: schema
    for schema in (
        _schema("Affine", alpha=_Kind.FLOAT, beta=_Kind.FLOAT),
        _schema("Crop", ["border"], border=_Kind.INTS, scale=_Kind.INTS),
        _DYNAMIC_SLICE,
        _schema("ImageScaler", ["bias"], bias=_Kind.FLOATS, scale=_Kind.FLOAT),
        _schema("MeanVarianceNormalization", across_channels=_Kind.INT, normalize_variance=_Kind.INT),
        _schema("ParametricSoftplus", ["alpha", "beta"], alpha=_Kind.FLOAT, beta=_Kind.FLOAT),
        _schema("Scale", scale=_Kind.FLOAT),
        _schema("ScaledTanh", ["alpha", "beta"], alpha=_Kind.FLOAT, beta=_Kind.FLOAT),
    )
}
