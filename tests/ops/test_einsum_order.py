from onnxkiln.ops.einsum_order import contraction_order


def terms(equation, **lengths):
    return [{label: lengths[label] for label in term} for term in equation.split(",")]


def test_a_chain_that_ends_in_a_vector_starts_from_there():
    assert contraction_order(terms("ij,jk,kl,l", i=90, j=90, k=90, l=90), "i") == [(2, 3), (1, 2), (0, 1)]


def test_the_longest_axis_is_summed_away_first():
    order = contraction_order(terms("i,j,ijk", i=20, j=400, k=2), "k")
    assert order == [(1, 2), (0, 1)]


def test_a_long_chain_makes_no_outer_product():
    left = [{str(i): 9, str(i + 1): 9} for i in (*range(0, 30, 2), *range(1, 30, 2))]
    for i, j in contraction_order(left, ["0", "30"]):
        product = dict.fromkeys(left[i].keys() ^ left[j].keys(), 9)
        assert len(product) == 2
        left = [*left[:i], product, *left[i + 1 : j], *left[j + 1 :]]
    assert left == [{"0": 9, "30": 9}]
