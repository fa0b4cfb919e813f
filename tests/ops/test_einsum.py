import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from single import check_op, run_op
from support import model, node, normal

import onnxkiln
from onnxkiln.errors import ModelError, OperandError

LENGTHS = {"i": 2, "j": 3, "K": 4, "l": 1}


@given(st.lists(st.text(list(LENGTHS), max_size=4), min_size=1, max_size=5), st.data())
def test_any_equation_matches_numpy(terms, data):
    letters = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = data.draw(st.sampled_from(["", "->" + "".join(letters[::2]), "->" + "".join(letters)]))
    equation = ",".join(terms) + output
    inputs = [normal(*map(LENGTHS.get, term), dtype=np.float64) for term in terms]
    check_op("Einsum", *inputs, gives=np.einsum(equation, *inputs), rtol=1e-12, atol=1e-12, equation=equation)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij, ...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...i->...i", [(3, 2, 3)]),
        ("ij,jk->ki", [(2, 1), (3, 4)]),
        ("ij,kl,jk->il", [(2, 0), (3, 4), (0, 3)]),
    ],
)
def test_ellipses_and_lengths_of_one_broadcast(equation, shapes):
    inputs = [(normal(*shape) * 9).astype(np.int32) for shape in shapes]
    check_op("Einsum", *inputs, gives=np.einsum(equation, *inputs), equation=equation)


def test_matrices_before_a_vector_are_not_multiplied_together():
    feeds = {"a": normal(3, 3), "b": normal(3, 3), "v": normal(3)}
    shapes = {"a": ["n", "n"], "b": ["n", "n"], "v": ["n"]}
    proto = model([node("Einsum", "a b v", equation="ij,jk,k->i")], feeds, shapes=shapes)
    assert onnxkiln.infer_sizes(proto).flops.evaluate({"n": 1000}) == 4 * 1000**2


def test_an_integer_total_wraps_around():
    x, scale = np.int32([[2**31 - 1, 2**31 - 1, 13]]), np.int32([3])
    check_op("Einsum", x, scale, gives=np.int32([33]), equation="ij,i->i")


@pytest.mark.parametrize("equation", ["i.j", "ij,jk", "ij->ii", "ij->k", "i1", "ij->i->j"])
def test_a_malformed_equation_is_refused(equation):
    with pytest.raises(ModelError):
        run_op("Einsum", normal(2, 3), equation=equation)


@pytest.mark.parametrize("equation", ["i", "ijk...", "ii"])
def test_an_operand_that_does_not_fit_its_term_is_refused(equation):
    with pytest.raises(OperandError):
        run_op("Einsum", normal(2, 3), equation=equation)
