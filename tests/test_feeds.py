import numpy as np
import pandas as pd
import pytest
from support import ENGINES, by_onnxruntime, model, node

import onnxkiln

ECHO = model([node("Identity", "x")], {"x": np.array([""], object)}, shapes={"x": ["n"]})


@pytest.mark.parametrize("engine", ENGINES)
def test_missing_values_and_numbers_among_strings_become_text_as_in_onnxruntime(engine):
    feeds = {"x": np.array(["a", np.nan, None, pd.NA, np.float32("nan"), 1, 1.5, True], object)}
    (y,) = onnxkiln.InferenceSession(ECHO, engine=engine).run(None, feeds)
    assert y.tolist() == by_onnxruntime(ECHO, feeds)[0].tolist()
    assert y.tolist() == ["a", "nan", "None", "<NA>", "nan", "1", "1.5", "True"]
    assert feeds["x"][2] is None


@pytest.mark.parametrize("value", [None, np.arange(2), np.array(["a", {}], object)])
def test_what_has_no_plain_text_is_refused_for_a_string_input(value):
    with pytest.raises(onnxkiln.InputError, match="expected strings"):
        onnxkiln.InferenceSession(ECHO, engine="numpy").run(None, {"x": value})
