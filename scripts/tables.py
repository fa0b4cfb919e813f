"""Write the tables that spare a start from importing onnx and every operator's module.

Run it after adding an operator, or a version of one, and when a newer onnx has been reviewed.
"""

from pathlib import Path

from onnx import defs

from onnxkiln.frontend import schema_table
from onnxkiln.ops import registry


def tables() -> dict[Path, str]:
    schemas = [s for s in defs.get_all_schemas_with_history() if s.domain in registry.REVIEWED_OPSETS]
    return {schema_table.PATH: schema_table.text_of(schemas), registry.INDEX: registry.index_text()}


if __name__ == "__main__":
    for path, text in tables().items():
        path.write_text(text)
