"""The operators' signatures against every version of their schemas."""

import inspect

import numpy as np
from onnx import defs, helper

from onnxkiln.ops import registry


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode().replace("foward", "forward")
    return np.float32(value) if isinstance(value, float) else value


def test_a_keyword_has_its_schemas_default():
    found, expected = {}, {}
    for schema in defs.get_all_schemas_with_history():
        operator = registry.find(schema.domain, schema.name, schema.since_version)
        for name, parameter in inspect.signature(operator.function).parameters.items() if operator else ():
            declared = schema.attributes.get(name)
            if declared and declared.default_value.type and parameter.default not in (parameter.empty, None):
                key = schema.name, schema.since_version, name
                found[key] = plain(parameter.default)
                expected[key] = plain(helper.get_attribute_value(declared.default_value))
    assert found
    assert found == expected
