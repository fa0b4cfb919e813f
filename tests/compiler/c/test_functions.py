"""The functions in the headers beside kiln_math.h keep their stated errors, however they are built."""

import math
import platform

import numpy as np
import pytest
from compiler.c.primitives import compile_function
from exporting import building
from support import check, model, node, normal, program

import onnxkiln
from onnxkiln.tensor.core import elementwise

EXPONENTIAL = {"expm1": 2, "log1p": 2, "sinh": 3, "cosh": 2, "asinh": 3, "acosh": 3, "atanh": 3}
TRIGONOMETRIC = {"sin": 3, "cos": 3, "tan": 4, "asin": 3, "acos": 2, "atan": 2}
UNARY = {
    np.float32: EXPONENTIAL | TRIGONOMETRIC,
    np.float64: EXPONENTIAL | TRIGONOMETRIC | {"log": 1, "erf": 2, "tanh": 3},
}
BINARY = {np.float32: {"pow": 1, "fmod": 0, "mod": 0}, np.float64: {"pow": 2, "fmod": 0, "mod": 0}}
COUNT = 5001

each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=["default", "unfused"])
def toolchain(request, monkeypatch):
    if request.param == "unfused":
        if platform.machine() != "x86_64":
            pytest.skip("only x86 can lack fused multiply-add")
        monkeypatch.setenv("ONNXKILN_CC", f"{program('gcc')} -mno-fma -mno-avx512f")


def edges(dtype):
    info = np.finfo(dtype)
    limits = [info.max, info.smallest_normal, info.smallest_subnormal, 1 + info.eps, 1 - info.epsneg]
    sizes = np.array([np.nan, np.inf, 0, 0.5, 1, 2, 3, 2**20, 2**23 + 1, 2**52 + 1, 1e30, *limits], dtype)
    return np.concatenate([sizes, -sizes])


def any_bits(rng, dtype):
    return np.frombuffer(rng.bytes(COUNT * np.dtype(dtype).itemsize), dtype)


@np.errstate(all="ignore")
def arguments(dtype):
    rng, overflow = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    ranges = [(-1, 1), (-4, 4), (-40, 40), (-overflow, overflow), (overflow - 1, overflow + 1)]
    parts = [rng.uniform(*ends, COUNT) for ends in ranges]
    near_one = 1 + rng.uniform(-1, 1, COUNT) * 2 ** rng.uniform(-53, 0, COUNT)
    quarter_turns = np.rint(2 ** rng.uniform(0, 22, COUNT)) * (np.pi / 2)
    scales = 2 ** rng.uniform(-30, 30, COUNT)
    every = [edges(dtype), any_bits(rng, dtype), *parts, near_one, -near_one, quarter_turns, scales]
    return np.concatenate(every).astype(dtype)


@np.errstate(all="ignore")
def pairs(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def uniform(low, high):
        return rng.uniform(low, high, COUNT)

    bases = [abs(any_bits(rng, dtype)), uniform(0.5, 2), 1 + 2 ** uniform(-53, 0)]
    parts = [
        [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))],
        (any_bits(rng, dtype), any_bits(rng, dtype)),
        *((x, uniform(-1.2, 1.02) * np.log(info.max) / np.log(x)) for x in bases),  # results of every size
        (uniform(-9, 9), np.rint(uniform(-9, 9))),
        (uniform(-1e6, 1e6), uniform(-3, 3)),
        (np.rint(uniform(-99, 99)) * 0.1, np.full(COUNT, 0.1)),
        (uniform(-99, 99) * info.smallest_normal, uniform(0, 2) * info.smallest_normal),
    ]
    return [np.concatenate(column).astype(dtype) for column in zip(*parts)]


def compile_operations(ops, *examples):
    return compile_function(lambda *xs: {op: elementwise(op, *xs) for op in ops}, *examples)


@np.errstate(all="ignore")
def assert_within(bound, op, found, *operands):
    if op == "erf":
        exact = np.vectorize(math.erf)(*operands)
    else:
        exact = getattr(np, op)(*(x.astype(np.longdouble) if bound else x for x in operands))
    rounded = exact.astype(found.dtype)
    ordinary, numbers = np.isfinite([rounded, *operands]).all(0) & (exact != 0), ~np.isnan(rounded)
    np.testing.assert_array_equal(found[~ordinary], rounded[~ordinary], err_msg=op)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(rounded[numbers]), err_msg=op)
    unit = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(found.dtype).max, 0, dtype=found.dtype)))
    assert (abs(found - exact) / unit)[ordinary].max() <= bound, op


@each_type
@pytest.mark.usefixtures("toolchain")
def test_errors_stay_within_the_stated_bounds(dtype):
    for bounds, operands in [(UNARY[dtype], [arguments(dtype)]), (BINARY[dtype], pairs(dtype))]:
        for op, found in compile_operations(bounds, *operands)(*operands).items():
            assert_within(bounds[op], op, found, *operands)


@each_type
def test_an_element_gets_the_same_bits_in_a_vector_and_alone(dtype):
    for ops, operands in [(UNARY[dtype], [arguments(dtype)]), (BINARY[dtype], pairs(dtype))]:
        operands = [x[::97].copy() for x in operands]
        together = compile_operations(ops, *operands)(*operands)
        one = compile_operations(ops, *(x[:1] for x in operands))
        alone = [one(*(x[i : i + 1] for x in operands)) for i in range(operands[0].size)]
        for op in ops:
            np.testing.assert_array_equal(np.concatenate([y[op] for y in alone]), together[op], err_msg=op)


@each_type
@pytest.mark.usefixtures("toolchain")
def test_a_power_that_the_type_can_hold_is_exact(dtype):
    beyond = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) < beyond]
    cases += [(x * x, 1.5, x**3) for x in range(200)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, expected = (np.array(column, dtype) for column in zip(*cases))
    np.testing.assert_array_equal(compile_operations(["pow"], x, y)(x, y)["pow"], expected)


@pytest.mark.parametrize("op", ["Elu", "Selu", "Softplus", "Sin", "Pow"])
def test_a_convolution_takes_them_as_its_epilogue(op):
    feeds, constants = {"x": normal(1, 3, 9, 9)}, {"w": normal(21, 3, 3, 3) / 4, "base": np.float32(1.7)}
    nodes = [node("Conv", "x w", "h"), node(op, "base h" if op == "Pow" else "h")]
    check(model(nodes, feeds, constants=constants), feeds)


@pytest.mark.parametrize(
    ("op", "needed"), [("Tanh", []), ("Elu", ["expm1"]), ("Cos", ["sin"]), ("Pow", ["pow"])]
)
def test_a_module_has_only_the_headers_that_it_needs(tmp_path, op, needed):
    onnxkiln.export(model([node(op, "x x" if op == "Pow" else "x")], {"x": normal(99)}), tmp_path, name="net")
    source = (tmp_path / "net.c").read_text()
    assert [name for name in ("expm1", "sin", "pow") if f"KILN_V({name}_each)" in source] == needed


@pytest.mark.parametrize(("compiler", "target"), [("gcc", "avx512"), ("clang", "avx512"), ("gcc", "neon")])
def test_an_export_builds_without_warnings_and_runs_on_any_cpu(tmp_path, compiler, target):
    x = np.append(normal(100), np.float32(1e22))
    nodes = [
        node("Sin", "x", "s"),
        node("Cosh", "s", "c"),
        node("Pow", "c s", "p"),
        node("Mod", "p c", fmod=1),
    ]
    built = building.build(model(nodes, {"x": x}), tmp_path, compiler=program(compiler), target=target)
    s = np.sin(x.astype(float))
    expected = np.fmod(np.cosh(s) ** s, np.cosh(s))
    np.testing.assert_allclose(building.run(built, x)[0], expected, atol=2e-6)
