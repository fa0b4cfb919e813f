import pytest
from compiler.stages import steps_after
from support import check, model, node, normal

from onnxkiln.compiler.program import Launch


@pytest.mark.parametrize(("depth", "columns", "chains"), [(48, 16, 4), (18, 16, 2), (48, 32, 2), (47, 16, 1)])
def test_one_narrow_row_is_summed_in_several_chains(depth, columns, chains):
    feeds = {"x": normal(1, depth)}
    proto = model([node("MatMul", "x w")], feeds, constants={"w": normal(depth, columns)})
    (launch,) = steps_after("schedule", proto, Launch)
    assert {micro.chains for micro in launch.kernel.schedule.macrokernel.microkernels} == {chains}
    check(proto, feeds, atol=1e-5)
