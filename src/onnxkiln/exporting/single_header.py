"""An export in one header. Several may be implemented in one C file, where they share the support code."""

import re

from onnxkiln.compiler.c.module import Module
from onnxkiln.compiler.c.writer import runtime_file
from onnxkiln.exporting.filling import filled, mark_of, template

_TEMPLATES = ("model.c", "state.c", "strings.c")
_PRIVATE_NAME = re.compile(r"\b(?:kiln|KILN)_\w+(?![\w$])")
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)
_FUNCTION = re.compile(r"(?:KILN_KERNEL\(|void )(\w+)")


def joined(name: str, module: Module, header: str, source: str, wrapper: str) -> str:
    source, wrapper = (text.replace(f'\n#include "{name}.h"\n', "\n") for text in (source, wrapper))
    support = [runtime_file(file) for file in module.definitions.headers]
    for text in support:
        guard = f"KILN_HAS_{mark_of(text)}"
        source = source.replace(text, f"#ifndef {guard}\n#define {guard}\n{text}#endif\n", 1)
    own = "".join(map(template, _TEMPLATES))
    macros = set(_MACRO.findall(own))
    shared = set(_PRIVATE_NAME.findall("".join([runtime_file("kiln_types.h"), *support])))
    functions = (word for head in module.definitions.functions for word in _FUNCTION.findall(head))
    renamed = sorted({"kiln_second", *_PRIVATE_NAME.findall(own), *functions} - shared - macros)
    return filled(
        "single.h",
        name=name,
        header=header,
        source=source,
        wrapper=wrapper,
        support=mark_of(f"{module.definitions.target}{support[0]}"),
        renamings="".join(f"#define {word} {word}_of_{name}\n" for word in renamed),
        endings="".join(f"#undef {word}\n" for word in [*renamed, *sorted(macros)]),
    )
