"""What each pass gives, as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxkiln.compiler import program as steps
from onnxkiln.compiler.buffers import Buffer, BufferView
from onnxkiln.compiler.expr import Apply, Const, Element, Expr, Position, Reduction, Store, VectorLoop
from onnxkiln.compiler.indices import Local, generic_index
from onnxkiln.compiler.kernels import Gemm, GemmSchedule, Kernel, Nest, Pointer, Schedule, TransposeSchedule
from onnxkiln.compiler.plan.placement import view_of
from onnxkiln.compiler.plan.planner import FusionPlan
from onnxkiln.compiler.program import FusionGroup, Program, Step
from onnxkiln.dims import Shape
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import View
from onnxkiln.ir.printing import Printer, format_region, format_type, indented, origin_note


def format_ir(ir: Region | FusionPlan | Program) -> str:
    if isinstance(ir, Region):
        return format_region(ir)
    printer = _ProgramPrinter(ir if isinstance(ir, FusionPlan) else None)
    return "".join(f"{line}\n" for line in printer.program(ir.program if isinstance(ir, FusionPlan) else ir))


def _loops(loops: Sequence[Local]) -> str:
    return ", ".join(f"{loop} < {loop.extent}" for loop in loops) or "once"


def _vector(vector: VectorLoop | None) -> str:
    return "scalar" if vector is None else f"{vector.dtype} vectors, {vector.interleave} at a time"


class _ProgramPrinter:
    """A buffer is named by its kind, and numbered in the order in which those of that kind appear."""

    def __init__(self, plan: FusionPlan | None) -> None:
        self._plan, self._values = plan, Printer()
        self._names: dict[Buffer | Kernel, str] = {}
        self._serials: Counter[str] = Counter()

    def _name(self, thing: Buffer | Kernel) -> str:
        if thing not in self._names:
            stem = f"{thing.name}_" if isinstance(thing, Kernel) else thing.kind.replace("parameter", "p")
            self._names[thing] = "sums" if stem == "stack" else f"{stem}{self._serials[stem]}"
            self._serials[stem] += 1
        return self._names[thing]

    def program(self, program: Program) -> Iterator[str]:
        def ports(side: Sequence[tuple[Buffer, Shape]]) -> str:
            return ", ".join(f"{self._name(x)}: {format_type(x.dtype, shape)}" for x, shape in side)

        launches = (step for step in steps.all_steps(program.steps) if isinstance(step, steps.Launch))
        for kernel in dict.fromkeys(launch.kernel for launch in launches):
            yield f"kernel {self._name(kernel)}({', '.join(map(self._name, kernel.parameters))}):"
            yield from indented([*self._schedule(kernel.schedule), *self._work(kernel.work)])
        yield f"program({ports(program.inputs)}) -> ({ports(program.outputs)}):"
        if program.longest_slice is not None:
            yield f"  slice {program.batch} by {program.longest_slice}"
        yield from self._body(program.steps)

    def _body(self, body: Sequence[Step]) -> Iterator[str]:
        return indented(line for step in body for line in self._step(step))

    def _step(self, step: Step) -> Iterator[str]:
        match step:
            case FusionGroup():
                yield from self._group(step)
            case Nest() | Gemm():
                head, *rest = self._work(step)
                yield from (head + origin_note(step.origins), *rest)
            case steps.Launch(kernel, pointers, origins):
                yield f"{self._name(kernel)}({', '.join(map(self._pointer, pointers))}){origin_note(origins)}"
            case steps.Routine():
                args = (self._pointer(arg) if isinstance(arg, Pointer) else str(arg) for arg in step.args)
                yield f"{step.function}({', '.join(args)}){origin_note(step.origins)}"
            case steps.TileLoop(counts, lengths, _, body):
                yield f"for tiles {', '.join(f'{counter} < {n}' for counter, n in counts.items())}:"
                yield from indented(f"{symbol} = {length}" for symbol, length in lengths.items())
                yield from self._body(body)
            case steps.Branch(condition, then, otherwise):
                yield from (f"if {condition}:", *self._body(then), "else:", *self._body(otherwise))
            case steps.Repeat(counter, limit, going, body):
                yield f"for {counter}{'' if limit is None else f' < {limit}'} while {going}:"
                yield from self._body(body)
            case steps.Allocate(_, slots):
                for slot in slots:
                    yield f"allocate {slot.nbytes} bytes for {', '.join(map(self._name, slot.buffers))}"
            case steps.Verify(test, origin):
                yield f"{type(test).__name__.lower()} {test.condition}{origin_note([origin])}"
            case steps.Fetch(symbols, source):
                yield f"{', '.join(map(str, symbols))} = fetch {self._pointer(source)}"
            case steps.Assign(values):
                if values:
                    yield f"{', '.join(map(str, values))} = {', '.join(map(str, values.values()))}"
            case steps.Copy(target, source, count):
                yield f"copy {count} from {self._pointer(source)} to {self._pointer(target)}"
            case steps.Alias(alias, source):
                yield f"{self._name(alias)} = {self._name(source)}"
            case steps.Draw(target, seeded):
                yield f"draw {'the run number' if seeded else 'random bits'} to {self._pointer(target)}"

    def _pointer(self, pointer: Pointer) -> str:
        name = self._name(pointer.buffer)
        return name if pointer.offset == 0 else f"&{name}[{pointer.offset}]"

    def _group(self, group: FusionGroup) -> Iterator[str]:
        """Its reads, its nodes and its write. An address is in terms of the value's axes: `i0`, `i1`, ..."""
        assert self._plan is not None
        yield f"group:{origin_note(dict.fromkeys([*(node.origin for node in group.nodes), group.origin]))}"
        product, lines = group.product, []
        seen = {y for node in group.nodes for y in node.outputs}
        places = dict(zip(product.node.inputs, (product.a, product.b))) if product else {}

        def read(x: Value) -> None:
            assert self._plan is not None
            if x in seen or (x.data is not None and x.size == 1):
                return
            seen.add(x)
            views, base = self._plan.views, x
            while base not in views and base.node is not None and isinstance(base.node.prim, View):
                base = base.node.inputs[0]
            if x in places or base in views:
                view = places.get(x) or view_of(x, views, views.__getitem__)
                lines.append(f"{self._values.name(x)} = {self._place(view, x.shape)}")
            elif x.node is not None:
                compute(x.node)

        def compute(node: Node) -> None:
            for x in node.inputs[1:] if node is group.scatter else node.inputs:
                read(x)
            lines.append(
                self._values.node(replace(node, inputs=node.inputs[1:]) if node is group.scatter else node)
            )

        for node in group.nodes:
            compute(node)
        read(group.value)
        result = group.scatter.outputs[0] if group.scatter else group.value
        yield from indented(
            [*lines, f"{self._place(group.target, result.shape)} = {self._values.name(result)}"]
        )

    def _place(self, view: BufferView, shape: Shape) -> str:
        return f"{self._name(view.buffer)}[{view.address(generic_index(shape))}]"

    def _schedule(self, schedule: Schedule) -> Iterator[str]:
        yield f"tasks: {_loops(schedule.task_loops)}"
        if isinstance(schedule, TransposeSchedule):
            yield f"transposed tile: {schedule.rows} rows, {schedule.columns} columns"
            return
        if isinstance(schedule, GemmSchedule):
            stored = "" if schedule.column_step is None else ", stored transposed"
            stored += "" if schedule.row_step is None else ", summed in place"
            yield f"block: {schedule.block_rows} rows, {schedule.block_columns} columns{stored}"
            macros = filter(None, [schedule.macrokernel, schedule.last_panel])
            shapes = (f"{x.rows}x{x.columns}" for macro in macros for x in macro.microkernels)
            yield f"microkernels: {', '.join(shapes)}"
        yield f"innermost: {_vector(schedule.vector)}"

    def _work(self, work: Nest | Gemm) -> Iterator[str]:
        loops = work.loops if isinstance(work, Nest) else (*work.batches, work.row, work.column)
        yield f"for {_loops(loops)}{' in order' if isinstance(work, Nest) and work.ordered else ''}:"
        if isinstance(work, Gemm):
            depths = " x ".join(str(depth.count) for depth in work.depths)
            form = f"{'sliding ' * work.slides}in panels of {work.panel_width}"
            operands = f"{self._pointer(work.a)}, {self._pointer(work.b)} {form}"
            yield f"  sum = dot({operands}) over {depths}"
        yield from indented(self._statements(work.body))

    def _statements(self, body: Expr) -> list[str]:
        """A subexpression that is used twice gets a name, or the text could be exponentially long."""
        uses = Counter(arg for expr in body.walk() for arg in expr.args)
        lines: list[str] = []
        texts: dict[Expr, str] = {}

        def text(expr: Expr) -> str:
            if expr not in texts:
                texts[expr] = self._expression(expr, [text(arg) for arg in expr.args])
                if uses[expr] > 1 and isinstance(expr, Apply | Reduction):
                    lines.append(f"t{len(lines)} = {texts[expr]}")
                    texts[expr] = f"t{len(lines) - 1}"
            return texts[expr]

        for store in [body] if isinstance(body, Store) else body.args:
            lines.append(text(store).removeprefix("(").removesuffix(")"))
        return lines

    def _expression(self, expr: Expr, args: Sequence[str]) -> str:
        match expr:
            case Const(dtype, _, bits):
                return str(np.frombuffer(bits, dtype)[0])
            case Position(_, _, size):
                return str(size)
            case Element(_, _, buffer, address, looked_up):
                found = "".join(f", {at} = {arg}" for at, arg in zip(looked_up, args))
                return "sum" if buffer.kind == "stack" else f"{self._name(buffer)}[{address}{found}]"
            case Apply(dtype, _, op):
                return f"{op}{f'<{dtype}>' if op.endswith('cast') else ''}({', '.join(args)})"
            case Reduction(_, _, op, loops, vector):
                return f"reduce_{op}<{_loops(loops)}{f'; {_vector(vector)}' if vector else ''}>({args[0]})"
            case Store(_, _, combiner):
                return f"({args[0]} {combiner or ''}= {args[1]})"
        raise AssertionError(expr)
