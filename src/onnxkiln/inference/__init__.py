"""What can be known about a model without running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxkiln.base.dtypes import Type
from onnxkiln.dims import Shape, Size
from onnxkiln.frontend.source import Model, read_graph

InputShapes = Mapping[str, Sequence[int | str | None]]


def infer_shapes(model: Model, input_shapes: InputShapes | None = None) -> dict[str, Shape | None]:
    """Each value's shape, as `int`s and `Dim`s; None if its rank is unknown or it is no tensor.

    `input_shapes` replaces what the model declares, with a length, a name or None for each axis.
    Values inside subgraphs are included. Shapes that cannot agree raise `OperandError`.
    """
    from onnxkiln.inference.facts import infer

    return infer(read_graph(model), input_shapes).shapes


def infer_types(model: Model) -> dict[str, Type | None]:
    """Each value's type: a NumPy dtype for a tensor, and otherwise an object that prints as ONNX's name."""
    from onnxkiln.inference.facts import infer

    return infer(read_graph(model)).types


@dataclass(frozen=True)
class Sizes:
    """What a model costs. None is a figure that is unknown, or that depends on data or on an unnamed axis.

    Nodes go by the names that messages use, such as `node 'conv1' (Conv)`.
    """

    weight_bytes: int
    peak_bytes: Size | None
    """The native engine's working memory on this CPU, without weights, inputs and outputs."""
    flops: Size | None
    value_bytes: Mapping[str, Size | None] = field(repr=False)
    scratch_bytes: Mapping[str, Size | None] = field(repr=False)
    """The parts of the working memory that only one node uses."""
    node_flops: Mapping[str, Size | None] = field(repr=False)
    """For the main graph's nodes. A loop multiplies its body's count, and a branch takes the larger."""


def infer_sizes(model: Model, input_shapes: InputShapes | None = None) -> Sizes:
    """Memory and arithmetic, as `int`s and `Dim`s over the model's names for its dimensions."""
    from onnxkiln.inference.sizes import sizes

    return sizes(read_graph(model), input_shapes)
