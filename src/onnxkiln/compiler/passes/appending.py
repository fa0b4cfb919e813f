"""The appending pass: what a stream stores at the end of a value is not also joined to it in a copy."""

from onnxkiln.compiler.passes.rebuilding import rebuild
from onnxkiln.compiler.target import Target
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Concat, Slice, Transpose
from onnxkiln.ir.state import Write
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply


def append_in_place(root: Region, target: Target) -> Region:
    """A Concat of a part of a store with what is written next to it becomes a view of the store."""
    writes = {node.inputs[0]: node for node in root.nodes if isinstance(node.prim, Write)}
    if not writes:
        return root
    joins = {id(node.prim): write for node in root.nodes if (write := _write_for(node, writes))}
    done: set[int] = set()

    def replace(node: Node) -> Tensor | None:
        if id(node.prim) in done:
            return Tensor(node.inputs[0])
        if (write := joins.pop(id(node.prim), None)) is None:
            return None
        assert isinstance(write.prim, Write) and isinstance(node.prim, Concat)
        done.add(id(write.prim))
        (held, order), (store, part) = _beneath_transpose(node.inputs[0]), write.inputs
        window = held.node and held.node.prim
        assert isinstance(window, Slice)
        new = Tensor(node.inputs[1])
        if part.node is not None and order is not None:
            new = apply(part.node.prim, new)
        written = apply(Write(write.prim.corner), Tensor(store), new)
        axis = node.prim.axis if order is None else order[node.prim.axis]
        shape = tuple(node.prim.shape[node.prim.axis] if i == axis else n for i, n in enumerate(window.shape))
        whole = apply(Slice(shape, window.starts, window.steps), written)
        return whole if order is None else apply(Transpose(tuple(shape[i] for i in order), order), whole)

    return rebuild(root, replace)


def _write_for(node: Node, writes: dict[Value, Node]) -> Node | None:
    if not isinstance(node.prim, Concat) or len(node.inputs) != 2:
        return None
    held, order = _beneath_transpose(node.inputs[0])
    if held.node is None or not isinstance(window := held.node.prim, Slice) or set(window.steps) != {1}:
        return None
    if (write := writes.get(held.node.inputs[0])) is None:
        return None
    assert isinstance(write.prim, Write)
    axis = node.prim.axis if order is None else order[node.prim.axis]
    end = tuple(start + window.shape[i] * (i == axis) for i, start in enumerate(window.starts))
    part = write.inputs[1] if order is None else _beneath_transpose(write.inputs[1])[0]
    if part is not node.inputs[1] or write.prim.corner != end:
        return None
    return writes.pop(held.node.inputs[0])


def _beneath_transpose(value: Value) -> tuple[Value, tuple[int, ...] | None]:
    if value.node is not None and isinstance(value.node.prim, Transpose):
        return value.node.inputs[0], value.node.prim.order
    return value, None
