from onnx import defs

from onnxkiln.frontend import schema_table


def test_the_table_gives_what_onnx_gives_at_every_opset():
    for domain, name in {(schema.domain, schema.name) for schema in defs.get_all_schemas_with_history()}:
        for opset in range(1, schema_table.newest_opsets().get(domain, 0) + 1):
            found = schema_table.find(domain, name, opset)
            if defs.has(name, opset, domain):
                assert found == schema_table.Signature.of(defs.get_schema(name, opset, domain))
            else:
                assert found is None


def test_the_table_does_not_answer_for_an_opset_that_is_newer_than_it():
    assert schema_table.find("", "Relu", schema_table.newest_opsets()[""] + 1) is None
