"""Classical pipelines: strings go in and come out as indices, and ZipMap's dictionaries as a matrix."""

import re

import numpy as np
import pytest
from exporting.building import SANITIZED, assert_refused, attempt, build, run, run_source
from support import ML, assert_same, by_onnxruntime, ints, model, node

import onnxkiln

TOWNS = ["Oslo", "Zürich", 'a"b\\c*/??/', ""]
LABELS = ["stay", "go", "Oslo"]
FEEDS = {
    "town": np.array([["Zürich"], ["Paris"], [""], [TOWNS[2]]], object),
    "age": np.float32([[1], [2], [-3], [0]]),
}


def pipeline(**labels):
    weights = np.random.default_rng(1).standard_normal(15).tolist()
    labels = labels or {"classlabels_strings": LABELS}
    keys = {name.replace("_ints", "_int64s"): values for name, values in labels.items()}
    nodes = [
        node("OneHotEncoder", "town", "hot", domain=ML, cats_strings=TOWNS),
        node("Flatten", "hot", "flat"),
        node("Concat", "flat age", "features", axis=1),
        node(
            "LinearClassifier",
            "features",
            "label p",
            domain=ML,
            coefficients=weights,
            intercepts=[0.0] * 3,
            **labels,
        ),
        node("ZipMap", "p", "scores", domain=ML, **keys),
    ]
    return model(nodes, FEEDS, "label scores", shapes={"town": ["n", 1], "age": ["n", 1]})


def test_cpp_looks_strings_up_and_gets_labels_back(tmp_path):
    onnxkiln.export(pipeline(), tmp_path, name="net", verify=True)
    text = r"""
        #include <iostream>
        #include "net.hpp"
        int main() {
          std::vector<int64_t> towns;
          for (auto town : {"Zürich", "Paris", "", "a\"b\\c*/?\?/"}) towns.push_back(net_string_index(town));
          auto [labels, scores] = kiln::net::Session().infer(towns, std::vector<float>{1, 2, -3, 0});
          const char *columns[] = net_OUTPUT_1_LABELS;
          for (int row = 0; row < 4; row++) {
            std::cout << net_string_at(labels.data[row]) << ' ' << columns[labels.data[row]];
            for (int column = 0; column < 3; column++) std::cout << ' ' << scores.data[3 * row + column];
            std::cout << '\n';
          }
          return net_string_at(-1) || net_string_at(net_STRING_COUNT) || net_string_index(nullptr) != -1;
        }"""
    rows = [line.split() for line in run_source(tmp_path, text, cpp=True)]
    labels, scores = by_onnxruntime(pipeline(), FEEDS)
    assert [row[0] for row in rows] == [row[1] for row in rows] == labels.tolist()
    assert_same(
        np.float64([row[2:] for row in rows]), [[row[key] for key in LABELS] for row in scores] * np.ones(1)
    )


def test_an_index_that_is_no_string_is_refused(tmp_path):
    proto = pipeline(classlabels_ints=[7, -1, 3])
    program = build(proto, tmp_path, *SANITIZED, verify={"town": ints(3, -1)[:, None]})
    assert "#define net_OUTPUT_1_LABELS {7, -1, 3}" in (tmp_path / "net.h").read_text()
    labels, _ = run(program, ints(1, -1, 3, 2)[:, None], FEEDS["age"], outputs=2)
    assert_same(labels, by_onnxruntime(proto, FEEDS)[0])
    for index in (-2, 4, 2**62):
        done, _ = attempt(program, ints(0, index)[:, None], FEEDS["age"][:2], outputs=2)
        assert_refused(done, "the input 'town': its indices run from")


def test_strings_are_imputed_compared_and_renamed(tmp_path):
    nodes = [
        node("Equal", "x blank", "missing"),
        node("Where", "missing usual x", "filled"),
        node("LabelEncoder", "filled", domain=ML, keys_strings=["a", "b"], values_strings=["b", "c"]),
    ]
    constants = {"blank": np.array([""], object), "usual": np.array(["b"], object)}
    feeds = {"x": np.array(["", "a", "b", "c", "z"], object)}
    proto = model(nodes, feeds, "y missing", constants, shapes={"x": ["n"]})
    assert_same(onnxkiln.InferenceSession(proto).run(None, feeds), by_onnxruntime(proto, feeds))
    assert len(onnxkiln.export(proto, tmp_path, verify=feeds, tolerance=0)) == 3
    assert re.findall(r'^  {"(\w*)", ', (tmp_path / "model.c").read_text(), re.MULTILINE)[:2] == ["b", "c"]


@pytest.mark.parametrize(
    ("each", "message"),
    [
        (node("Equal", "x z", name="n"), "node 'n' .* both come from the inputs"),
        (node("Concat", "x z", axis=0, name="n"), "node 'n' .* repeats strings"),
        (node("StringConcat", "x z", name="n"), "node 'n' .* in Python"),
        (node("OneHotEncoder", "x", domain=ML, cats_strings=["a\0b"], name="n"), "node 'n' .* NUL"),
    ],
)
def test_what_needs_more_than_an_index_is_refused(tmp_path, each, message):
    feeds = dict.fromkeys("xz", np.array(["a"], object))
    with pytest.raises(onnxkiln.UnsupportedError, match=message):
        onnxkiln.export(model([each], feeds), tmp_path)
