"""Fill in the templates."""

from collections.abc import Iterable

from onnxkiln.base import dtypes
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.module import Module
from onnxkiln.compiler.c.writer import c_type, runtime_file, string
from onnxkiln.errors import UnsupportedError
from onnxkiln.exporting import declarations, single_header, stack, state_tables
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.filling import filled, mark_of, rows_of
from onnxkiln.exporting.programs import ExportedPort, Programs
from onnxkiln.exporting.weights import Weights


def render(choices: Choices, programs: Programs) -> dict[str, bytes]:
    """Each file's name and contents."""
    name = choices.name
    main = _harness(choices, programs) if choices.harness else None
    module = Module(programs.target)
    module.add("kiln_first", programs.first)
    if programs.second is not None:
        module.add("kiln_second", programs.second)
    if choices.threads > 1:
        module.definitions.headers["kiln_pool.h"] = None
    code = module.source()
    state = state_tables.source(name, programs.state, module.definitions) if programs.state else ""
    weights = Weights.of(module.definitions.weights, code + state, choices.weights)
    mark = mark_of(code + state + str(weights.offsets), weights.known)
    header = _header(choices, programs, weights, mark)
    source, wrapper = _source(name, programs, weights, module, code, state, mark), _wrapper(name, programs)
    if programs.target.is_microcontroller:
        nbytes = stack.stack_bytes(
            choices, programs, {f"{name}.h": header.encode(), f"{name}.c": source.encode()}
        )
        header = _header(choices, programs, weights, mark, nbytes)
    texts = {f"{name}.h": header, f"{name}.c": source, f"{name}.hpp": wrapper}
    if choices.single_header:
        texts = {f"{name}.h": single_header.joined(name, module, header, source, wrapper)}
    files = {file: text.encode() for file, text in texts.items()}
    files |= {} if weights.file is None else {f"{name}.weights": weights.file}
    return files | ({} if main is None else {f"{name}_main.c": main.encode()})


def _header(
    choices: Choices, programs: Programs, weights: Weights, mark: str, stack_bytes: int | None = None
) -> str:
    return filled(
        "model.h",
        code=mark,
        ports=mark_of(_ports(programs)),
        name=choices.name,
        types=runtime_file("kiln_types.h"),
        arguments="\n".join(declarations.arguments(choices.name, programs)),
        input_count=len(programs.inputs),
        output_count=len(programs.outputs),
        weights_size=len(weights.file or b""),
        threads=choices.threads,
        state_count=len(programs.state.ports) if programs.state else 0,
        state_size=declarations.state(choices.name, programs),
        state_functions=filled("state.h", name=choices.name) if programs.state else "",
        workspace=declarations.workspace(choices.name, programs, choices.threads),
        stack=declarations.stack(choices.name, stack_bytes),
        lookups=filled("strings.h", name=choices.name, count=len(programs.strings))
        if programs.has_text
        else "",
    )


def _source(
    name: str, programs: Programs, weights: Weights, module: Module, code: str, state: str, mark: str
) -> str:
    ports = [(len(shape), x.dtype.itemsize, 0) for x, shape in programs.first.inputs]
    for y, shape in programs.first.outputs:
        ports.append(
            (len(shape), y.dtype.itemsize, module.definitions.allocation(Buffer("growing", y.dtype)))
        )
    text = filled(
        "model.c",
        name=name,
        code=code,
        state=state,
        with_state="_with_state" if state else "",
        input_count=len(programs.first.inputs),
        output_count=len(programs.first.outputs),
        mark=mark,
        second="kiln_refuse" if programs.second is None else "kiln_second",
        may_turn_back=int(programs.may_turn_back),
        ports=rows_of(ports),
        pool_block=module.definitions.allocation(Buffer("growing", dtypes.UINT8)),
        attempt_block=module.definitions.allocation(Buffer("growing", dtypes.UINT8)),
        promise_block=module.definitions.allocation(Buffer("growing", dtypes.UINT8)),
        offsets=weights.offset_table(),
        known=weights.initializer(),
        checksum=f"{weights.checksum:#x}",
    )
    if not programs.has_text:
        return text
    ascending = sorted(range(len(programs.strings)), key=lambda index: programs.strings[index].encode())
    return text + filled("strings.c", name=name, rows=rows_of(zip(map(string, programs.strings), ascending)))


def _wrapper(name: str, programs: Programs) -> str:
    inputs, outputs = programs.inputs, programs.outputs
    kinds = [c_type(y.type) for y in outputs]
    tensors = ", ".join(f"Tensor<{kind}>" for kind in kinds)
    results = ["results"] if len(kinds) == 1 else [f"std::get<{i}>(results)" for i in range(len(kinds))]
    parameters = [f"const Input<{c_type(x.type)}> &input{i}" for i, x in enumerate(inputs)]
    lists: dict[str, Iterable[object]] = {
        "parameters": parameters,
        "all_parameters": [
            *parameters,
            *(f"const Output<{kind}> &output{i}" for i, kind in enumerate(kinds)),
        ],
        "input_names": (f"input{i}" for i in range(len(inputs))),
        "output_names": (f"output{i}" for i in range(len(outputs))),
        "inputs": (f"input{i}.bind({string(x.name)}, {_lengths(x)})" for i, x in enumerate(inputs)),
        "result_outputs": (f"Output<{kind}>({result})" for kind, result in zip(kinds, results)),
        "input_ranks": (len(x.shape) for x in inputs),
        "item_sizes": (x.type.itemsize for x in inputs),
        "ranks": (len(y.shape) for y in outputs),
    }
    return filled(
        "model.hpp",
        name=name,
        result=tensors if len(kinds) == 1 else f"std::tuple<{tensors}>",
        copy_state=f"\n    check(::{name}_copy_state(&context_, &other.context_));" if programs.state else "",
        draws=str(programs.needs_entropy).lower(),
        is_fixed=str(programs.has_one_plan).lower(),
        **{field: ", ".join(map(str, items)) for field, items in lists.items()},
    )


def _lengths(x: ExportedPort) -> str:
    return "{" + ", ".join(str(length) if isinstance(length, int) else "-1" for length in x.shape) + "}"


def _harness(choices: Choices, programs: Programs) -> str:
    for x in (*programs.inputs, *programs.outputs):
        if dtypes.is_narrow(x.type) and x.type != dtypes.FLOAT16:
            raise UnsupportedError(
                f"the harness cannot be written, because a .npy file cannot hold '{x.name}', which is"
                f" {dtypes.NAMES[x.type]}; export without the harness"
            )
    ports = _ports(programs)
    implementation = f"#define {choices.name}_IMPLEMENTATION\n" if choices.single_header else ""
    return filled(
        "main.c", name=choices.name, ports=ports, mark=mark_of(ports), implementation=implementation
    )


def _ports(programs: Programs) -> str:
    ports = (*programs.inputs, *programs.outputs)
    return rows_of((string(x.name), string(x.type.str), len(x.shape), x.type.itemsize) for x in ports)
