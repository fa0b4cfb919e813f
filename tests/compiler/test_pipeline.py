"""Every stage prints and is verified, no pass changes its input, and the work grows with the graph."""

import cProfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from compiler.stages import after, printed, steps_after, traced
from support import ints, model, node, normal

from onnxkiln.cli import main
from onnxkiln.compiler import target
from onnxkiln.compiler.c.module import Module
from onnxkiln.compiler.pipeline import PASSES, compile_region, run_passes
from onnxkiln.compiler.printing import format_ir
from onnxkiln.compiler.program import Allocate, Launch, Slot, TileLoop, map_steps
from onnxkiln.compiler.verification import verify_ir
from onnxkiln.ir.verification import InvalidIR
from onnxkiln.tools.stages import STAGES

MODELS = sorted((Path(__file__).parents[2] / "benchmarks" / "models").glob("*.onnx"))
X = {"x": normal(2, 32)}
ANY_BATCH = {"x": ["n", 32]}


def residual(layers):
    nodes = []
    for n in range(layers):
        x, y = f"v{n}" if n else "x", f"v{n + 1}"
        nodes += [
            node("MatMul", f"{x} w{n}", f"g{n}"),
            node("Tanh", f"g{n}", f"t{n}"),
            node("Add", f"{x} t{n}", y),
        ]
    weights = {f"w{n}": normal(32, 32, seed=n) for n in range(layers)}
    return model(nodes, X, f"v{layers}", weights, shapes=ANY_BATCH)


def unrolled(steps):
    nodes = []
    for n in range(steps):
        nodes += [node("MatMul", f"{f'h{n - 1}' if n else 'x'} w", f"g{n}"), node("Tanh", f"g{n}", f"h{n}")]
    nodes.append(node("Concat", " ".join(f"h{n}" for n in range(steps)), axis=1))
    return model(nodes, X, constants={"w": normal(32, 32)}, shapes=ANY_BATCH)


def columns(count):
    feeds = {f"c{n}": normal(2, 1) for n in range(count)}
    return model([node("Concat", " ".join(feeds), axis=1)], feeds, shapes=dict.fromkeys(feeds, (None, 1)))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_each_stage_prints_and_no_later_pass_changes_it(path):
    region = traced(path)
    texts = [(region, format_ir(region))]
    texts += [(stage.ir, format_ir(stage.ir)) for stage in run_passes(region, target.AVX2, verify=True)]
    assert len(texts) == 1 + len(PASSES)
    assert all(format_ir(ir) == text for ir, text in texts)


def test_the_command_prints_any_stage_and_the_time_of_each(capsys):
    path = str(MODELS[0])
    main(["compile", path, "--time-passes"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(STAGES)
    main(["compile", path, "--emit", "c", "--dim", "batch=2"])
    assert "KILN_KERNEL(gemm" in capsys.readouterr().out
    for wrong in ([], ["--emit", "c", "-o", "out"]):
        with pytest.raises(SystemExit):
            main(["compile", path, *wrong])
        assert "either -o" in capsys.readouterr().err


def test_a_producer_writes_straight_into_the_concat_that_wants_it():
    nodes = [node("Relu", "x", "a"), node("Neg", "x", "b"), node("Concat", "a b", axis=1)]
    assert printed("kernels", model(nodes, X, shapes=ANY_BATCH)) == (
        "program(input0: float[n, 32]) -> (output0: float[n, 64]):\n"
        "  for i0 < n, i1 < 32:\n"
        "    output0[64*i0 + i1] = max(input0[32*i0 + i1], 0.0)\n"
        "  for i0 < n, i1 < 32:\n"
        "    output0[64*i0 + i1 + 32] = neg(input0[32*i0 + i1])\n"
    )


def test_views_and_shape_arithmetic_leave_no_code():
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Concat", "rows split", "shape", axis=0),
        node("Reshape", "x shape", "cube"),
        node("Transpose", "cube", "turned", perm=[0, 2, 1]),
        node("Exp", "turned"),
    ]
    assert printed("kernels", model(nodes, X, constants={"split": ints(4, 8)}, shapes=ANY_BATCH)) == (
        "program(input0: float[n, 32]) -> (output0: float[n, 8, 4]):\n"
        "  for i0 < n, i1 < 4, i2 < 8:\n"
        "    output0[32*i0 + i1 + 4*i2] = exp(input0[32*i0 + 8*i1 + i2])\n"
    )


def test_tiles_are_sized_by_the_targets_cache():
    def rows(l2_bytes):
        (loop,) = steps_after("kernels", residual(2), TileLoop, replace(target.AVX2, l2_bytes=l2_bytes))
        return loop.steps[0]

    assert rows(1 << 21) == pytest.approx(4 * rows(1 << 19), rel=0.01)


@pytest.mark.parametrize("build", [residual, unrolled])
def test_repeated_structure_is_scheduled_once(build):
    few, many = ({step.kernel for step in steps_after("schedule", build(n), Launch)} for n in (100, 300))
    assert len(many) <= len(few) + 2 <= 12


@pytest.mark.parametrize("build", [residual, unrolled, columns])
def test_ten_times_the_nodes_cost_at_most_twelve_times_the_calls_and_the_text(build, monkeypatch):
    monkeypatch.delenv("ONNXKILN_VERIFY_IR")

    def cost(size):
        proto, module = build(size), Module(target.AVX2)
        with cProfile.Profile() as profile:
            module.add("model", compile_region(traced(proto), target.AVX2))
        return np.array([sum(entry.callcount for entry in profile.getstats()), len(module.generated())])

    small = cost(100)
    assert (cost(1000) <= 12 * small).all()


def test_the_verifier_finds_a_value_that_is_used_before_it_is_defined():
    region = after("rewrite", residual(1))
    with pytest.raises(InvalidIR, match=r"after the pass 'mine'.*reads an undefined value"):
        verify_ir(replace(region, nodes=region.nodes[::-1]), after="mine")


def test_the_verifier_finds_a_fusion_group_that_reads_a_value_that_is_nowhere():
    with pytest.raises(InvalidIR, match="nowhere"):
        verify_ir(replace(after("fuse", residual(2)), views={}), after="mine")


def test_the_verifier_finds_buffers_that_share_a_slot_while_both_are_alive():
    def merged(step):
        if not isinstance(step, Allocate) or not step.slots:
            return step
        buffers = tuple(buffer for slot in step.slots for buffer in slot.buffers)
        return replace(step, slots=(Slot(buffers, step.slots[0].nbytes),))

    program = after("memory", residual(3))
    with pytest.raises(InvalidIR, match="alive together"):
        verify_ir(replace(program, steps=map_steps(program.steps, merged)), after="mine")
