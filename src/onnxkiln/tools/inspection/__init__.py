"""See inside a model: its values, what each node costs, and where it runs."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

from onnxkiln.frontend.source import Model, Source
from onnxkiln.tools.inspection import dot, page, text
from onnxkiln.tools.inspection.report import Report, report
from onnxkiln.tools.inspection.subject import Subject


class Inspection:
    """What `inspect` found. It prints as a table, and a notebook shows it as a page."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    @cached_property
    def _report(self) -> Report:
        """Planning memory takes most of the time, and DOT has no need of it."""
        return report(self._subject)

    def __str__(self) -> str:
        return text.render(self._report)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. A size is an integer, a formula as a string, or None if it is unknown."""
        return deepcopy(dict(self._report))

    def to_html(self) -> str:
        """A whole page, which loads nothing else."""
        return page.render(self._report)

    def to_dot(self) -> str:
        """The graph for Graphviz."""
        return dot.render(self._subject)

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())


def inspect(
    model: Model, *, dims: Mapping[str, int] | None = None, feeds: Mapping[str, Any] | None = None
) -> Inspection:
    """Describe a model, with no need for a C compiler unless there are `feeds`.

    `dims` gives lengths to dimensions, by name or as `INPUT:AXIS`. With `feeds`, their lengths are used,
    and the model is compiled and run to time each node.
    """
    return Inspection(Subject.of(Source.of(model), {} if dims is None else dims, feeds))
