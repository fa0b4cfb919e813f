"""The registry against the installed onnx."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import model, node, normal

import onnxkiln
from onnxkiln.ops import registry

ROOT = Path(__file__).parent.parent
script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/operators.py")))


def test_onnx_has_exactly_the_schemas_that_were_reviewed():
    reviewed = (ROOT / "tests/schema_versions.txt").read_text()
    assert set(script.versions().splitlines()) == set(reviewed.splitlines())


def test_no_schema_is_newer_than_the_reviewed_opset_of_its_domain():
    newer = [
        key
        for key, schemas in script.history().items()
        if schemas[-1].since_version > registry.REVIEWED_OPSETS.get(key[0], 0)
    ]
    assert newer == []


def test_every_operator_has_a_definition_or_a_body_from_opset_7_on():
    missing = {
        name
        for (domain, name), schemas in script.history().items()
        for opset in range(
            max(schemas[0].since_version, 1 if domain else 7), registry.REVIEWED_OPSETS[domain] + 1
        )
        if script.support(domain, name, opset) is None
    }
    assert missing == set()


def test_a_schema_that_was_not_reviewed_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(registry.REVIEWED_OPSETS, "", 13)
    with pytest.raises(onnxkiln.UnsupportedError, match="version 14 of Relu"):
        onnxkiln.infer_shapes(model([node("Relu", "x")], {"x": normal(2)}, opset=14))


def test_the_tables_of_schemas_and_of_operators_modules_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/tables.py"))["tables"]().items():
        assert path.read_text() == text, "run scripts/tables.py"


def test_the_page_of_operators_is_current():
    assert (ROOT / "docs/operators.md").read_text() == script.page(), "run scripts/operators.py"
