"""Separate what a kernel does from the buffers that it does it on, so that equal kernels can be seen."""

from dataclasses import replace
from functools import lru_cache

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer, placeholder
from onnxkiln.compiler.expr import Element, Expr, transform
from onnxkiln.compiler.indices import Local
from onnxkiln.compiler.kernels import Gemm, Nest, Pointer
from onnxkiln.dims import Size


def outline(work: Nest | Gemm) -> tuple[Nest | Gemm, dict[Buffer, Pointer]]:
    """The same work on parameters, and what to pass for each.

    An offset that no loop changes moves into the pointer. The parts of a Concat then share one kernel.
    """
    accesses = [work.a, work.b] if isinstance(work, Gemm) else []
    accesses += [Pointer(x.buffer, x.address) for x in work.body.walk() if isinstance(x, Element)]
    offsets: dict[Buffer, list[Size]] = {}
    for access in accesses:
        if access.buffer.kind != "stack":
            offsets.setdefault(access.buffer, []).append(_steady_part(access.offset))
    pointers = {buffer: Pointer(buffer, _common_offset(found)) for buffer, found in offsets.items()}
    parameters = {buffer: placeholder("parameter", buffer.dtype, n) for n, buffer in enumerate(pointers)}

    def inner(access: Pointer) -> Pointer:
        return Pointer(parameters[access.buffer], access.offset - pointers[access.buffer].offset)

    def change(expr: Expr) -> Expr:
        if not isinstance(expr, Element) or expr.buffer.kind == "stack":
            return expr
        place = inner(Pointer(expr.buffer, expr.address))
        return Element(expr.dtype, expr.args, place.buffer, place.offset, expr.looked_up)

    body, arguments = transform(work.body, change), dict(zip(parameters.values(), pointers.values()))
    if isinstance(work, Gemm):
        return replace(work, a=inner(work.a), b=inner(work.b), body=body), arguments
    return replace(work, body=body), arguments


@lru_cache(maxsize=1 << 14)
def _steady_part(address: Size) -> Size:
    def is_steady(atom: dims.Atom) -> bool:
        return not any(isinstance(symbol, Local) for symbol in atom.symbols)

    return dims.from_terms(term for term in dims.terms_of(address) if all(map(is_steady, term[0])))


def _common_offset(offsets: list[Size]) -> Size:
    distances = [offset - offsets[0] for offset in offsets]
    fixed = [distance for distance in distances if isinstance(distance, int)]
    return offsets[0] + min(fixed) if len(fixed) == len(distances) else 0
