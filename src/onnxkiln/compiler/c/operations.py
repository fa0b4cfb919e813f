"""The scalar operations in C, on one element and on a vector. They match `ir.scalars` exactly."""

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, FLOAT32, FLOAT64, DType, suffix
from onnxkiln.compiler.c.writer import c_type
from onnxkiln.compiler.expr import COSTLY

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_RELATIONS = {"eq": "==", "lt": "<", "le": "<="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_VECTOR_FUNCTIONS = {"min", "max", "abs", "sqrt", "floor", "ceil", "rint", "where", "fma", "mod", "fmod"}
_ON_LANES = {
    "min": "kiln_where_lanes({0} < {1}, {0}, {1})",
    "max": "kiln_where_lanes({0} > {1}, {0}, {1})",
    "where": "kiln_where_lanes({0}, {1}, {2})",
}
_IN_KILN_MATH = {FLOAT32: {"exp", "sigmoid", "log", "tanh", "erf"}, FLOAT64: {"exp", "sigmoid"}}
_FURTHER_HEADERS = {
    **dict.fromkeys(("expm1", "log", "log1p", "erf"), "kiln_exponential.h"),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), "kiln_exponential.h"),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), "kiln_trigonometric.h"),
    **dict.fromkeys(("mod", "fmod"), "kiln_remainder.h"),
    "pow": "kiln_power.h",
}


def is_real(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64)


def is_transcendental(op: str, dtype: DType) -> bool:
    """The runtime has these for one element, for one vector and, as `_each`, for several vectors."""
    return is_real(dtype) and op in COSTLY


def headers_for(op: str, dtype: DType) -> tuple[str, ...]:
    """What an operation needs beyond the headers of every module, in order."""
    if not is_real(dtype) or op in _IN_KILN_MATH[dtype] or op not in _FURTHER_HEADERS:
        return ()
    return "kiln_generic.h", _FURTHER_HEADERS[op]


def on_scalars(op: str, args: list[str], source: DType, result: DType) -> str:
    """`source` is the type of the last argument."""
    if op == "where":
        return "{} ? {} : {}".format(*args)
    if op == "cast":
        return _cast(args[0], source, result)
    if op == "quantize":
        return f"({c_type(result)})kiln_quantize({', '.join(args)}, {_limits(result)})"
    if op == "dequantize":
        return "(float)(int32_t)((uint32_t){} - (uint32_t){}) * {}".format(*args)
    if op == "bitcast":
        return f"((union {{ {c_type(source)} from; {c_type(result)} to; }}){{{args[0]}}}).to"
    if op in _RELATIONS:
        return f" {_RELATIONS[op]} ".join(args)
    return _on_reals(op, args, source) if is_real(source) else _on_integers(op, args, source)


def _limits(dtype: DType) -> str:
    return "{}, {}".format(*dtypes.limits(dtype))


def _on_reals(op: str, args: list[str], dtype: DType) -> str:
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(args)
    if op in ("neg", "fma"):
        return f"-{args[0]}" if op == "neg" else "{} * {} + {}".format(*args)
    if op in ("min", "max", "mod") or is_transcendental(op, dtype):
        return f"kiln_{op}_{suffix(dtype)}({', '.join(args)})"
    return f"{'fabs' if op == 'abs' else op}{'f' if dtype == FLOAT32 else ''}({', '.join(args)})"


def _on_integers(op: str, args: list[str], dtype: DType) -> str:
    """Arithmetic goes through an unsigned type, where C defines wrapping around."""
    a, b = args[0], args[-1]
    unsigned, bits = f"(uint{max(32, 8 * dtype.itemsize)}_t)", 8 * dtype.itemsize
    signed = dtype.kind == "i"
    if op in _BITWISE:
        return f"{a} {_BITWISE[op]} {b}"
    if op in ("add", "sub", "mul"):
        return f"({c_type(dtype)})({unsigned}{a} {_INFIX[op]} {unsigned}{b})"
    negated = f"({c_type(dtype)})(0 - {unsigned}{a})"
    in_range = f"(uint64_t){b} < {bits}"
    texts = {
        "neg": negated,
        "abs": f"{a} < 0 ? {negated} : {a}" if signed else a,
        "not": f"!{a}" if dtype == BOOL else f"({c_type(dtype)})~{a}",
        "min": f"{a} < {b} ? {a} : {b}",
        "max": f"{a} > {b} ? {a} : {b}",
        "shl": f"{in_range} ? ({c_type(dtype)})({unsigned}{a} << {b}) : 0",
        "shr": f"{in_range} ? {a} >> {b} : {f'{a} >> {bits - 1}' if signed else 0}",
    }
    return texts.get(op) or f"({c_type(dtype)})kiln_{op}_{'i' if signed else 'u'}64({a}, {b})"


def _cast(x: str, source: DType, result: DType) -> str:
    if dtypes.is_narrow(source):
        return f"kiln_decode({x}, {_format(source)})"
    if dtypes.is_narrow(result):
        return f"({c_type(result)})kiln_encode({x}, {_format(result)})"
    if result == BOOL:
        return f"{x} != 0"
    if is_real(source) and not is_real(result):
        return (
            f"({c_type(result)})kiln_saturate_{suffix(result if result.itemsize >= 4 else dtypes.INT32)}({x})"
        )
    return f"({c_type(result)}){x}"


def _format(dtype: DType) -> str:
    """The arguments that describe a narrow float to `kiln_encode` and `kiln_decode`."""
    info = dtypes.float_info(dtype)
    with np.errstate(all="ignore"):
        beyond, minus_zero = np.array([np.inf, -0.0], FLOAT32).astype(dtype).astype(FLOAT32)
    if info.nmant == 0:
        style = "POWERS"
    elif np.isnan(beyond):
        style = "NAN_LAST" if np.signbit(minus_zero) else "NAN_FOR_MINUS_ZERO"
    else:
        style = "IEEE" if np.isinf(beyond) else "FINITE"
    return f"{info.nexp}, {info.nmant}, {bool(info.nmant) - info.minexp}, KILN_{style}"


def fits_lanes(dtype: DType, lanes: DType) -> bool:
    """Whether a type has a vector form beside vectors of `lanes`. Booleans are masks instead."""
    return dtype == lanes or (
        lanes == FLOAT32 and dtype.kind in "iu" and dtype.itemsize < 4 + (dtype.kind == "i")
    )


def vector_function(name: str, dtype: DType) -> str:
    return f"kiln_{name}_v{suffix(dtype)}" if is_real(dtype) else f"kiln_{name}_{suffix(dtype)}_lanes"


def has_vector_form(op: str, source: DType, result: DType, lanes: DType) -> bool:
    if op == "cast":
        return (source == BOOL or fits_lanes(source, lanes)) and fits_lanes(result, lanes)
    if source == BOOL:
        return op in ("not", *_BITWISE)
    if op in ("quantize", "dequantize", "bitcast"):
        return lanes == FLOAT32 and fits_lanes(source, lanes) and fits_lanes(result, lanes)
    if source == lanes:
        return op in (*_INFIX, *_RELATIONS, "neg", *_VECTOR_FUNCTIONS) or is_transcendental(op, lanes)
    return fits_lanes(source, lanes) and op in (
        "add",
        "sub",
        "mul",
        "neg",
        *_RELATIONS,
        *_BITWISE,
        *_ON_LANES,
    )


def on_vectors(op: str, args: list[str], source: DType, result: DType) -> str:
    if op == "cast":
        return _vector_cast(args[0], source, result)
    if op == "quantize":
        return f"kiln_quantize_lanes({', '.join(args)}, {_limits(result)})"
    if op == "dequantize":
        return "__builtin_convertvector((kiln_vi32)((kiln_vu32){} - (kiln_vu32){}), kiln_vf32) * {}".format(
            *args
        )
    if op == "bitcast":
        same = f"(kiln_v{'f32' if is_real(result) else 'i32'}){args[0]}"
        return same if is_real(result) else f"{vector_function('wrap', result)}({same})"
    if op in _ON_LANES and not is_real(source):
        return _ON_LANES[op].format(*args)
    if op == "neg" and not is_real(source):
        return f"{vector_function('wrap', result)}((kiln_vi32)-(kiln_vu32){args[0]})"
    if op in _INFIX and not is_real(source):
        unsigned = f" {_INFIX[op]} ".join(f"(kiln_vu32){arg}" for arg in args)
        return f"{vector_function('wrap', result)}((kiln_vi32)({unsigned}))"
    if symbol := (_INFIX | _RELATIONS | _BITWISE).get(op):
        return f" {symbol} ".join(args)
    if op in ("neg", "not"):
        return f"{'-' if op == 'neg' else '~'}{args[0]}"
    return f"{vector_function(op, result)}({', '.join(args)})"


def _vector_cast(x: str, source: DType, result: DType) -> str:
    if is_real(result):
        return f"__builtin_convertvector({'-' if source == BOOL else ''}{x}, kiln_v{suffix(result)})"
    whole = f"kiln_saturate_lanes({x})" if is_real(source) else f"-{x}" if source == BOOL else x
    return f"{vector_function('wrap', result)}({whole})"
