"""Transposed tiles, loads of every second element, and layouts that follow a product."""

import itertools

import numpy as np
import pytest
from compiler.stages import printed
from support import check, model, node, normal


@pytest.mark.parametrize("perm", list(itertools.permutations(range(3)))[1:])
def test_any_transposition_at_lengths_around_a_block_and_a_tile(perm):
    proto = model([node("Transpose", "x", perm=perm)], {"x": normal(5, 6, 7)}, shapes={"x": ["a", "b", "c"]})
    assert ("transposed tile" in printed("schedule", proto)) == (perm[-1] != 2)
    for shape in [(1, 1, 1), (3, 4, 5), (65, 2, 67), (4, 130, 17), (66, 19, 0)]:
        check(proto, {"x": normal(*shape)}, rtol=0, atol=0)


def test_a_transposition_keeps_the_bits_of_integers():
    feeds = {"x": normal(70, 9).view(np.int32)}
    check(model([node("Transpose", "x")], feeds), feeds, rtol=0, atol=0)


@pytest.mark.parametrize(("features", "side"), [(4, 3), (70, 7), (9, 1), (130, 11)])
def test_a_convolution_stores_channels_first_across_the_pictures_of_a_batch(features, side):
    feeds = {"x": normal(5, 12, 2 * side, side + 1)}
    nodes = [node("Conv", "x w b", "c", strides=[2, 1]), node("Relu", "c")]
    weights = {"w": normal(features, 12, 1, 1), "b": normal(features)}
    proto = model(nodes, feeds, constants=weights, shapes={"x": ["n", 12, 2 * side, side + 1]})
    assert "stored transposed" in printed("schedule", proto)
    check(proto, feeds, atol=1e-5)


def test_a_stride_of_two_is_read_in_vectors_at_any_length():
    pool = node("MaxPool", "x", kernel_shape=[3], strides=[2])
    proto = model([pool], {"x": normal(1, 2, 40)}, shapes={"x": [1, 2, "n"]})
    assert "innermost: scalar" not in printed("schedule", proto)
    for length in range(3, 72):
        check(proto, {"x": normal(1, 2, length)}, rtol=0, atol=0)


@pytest.mark.parametrize(("channels", "is_transposed"), [(32, True), (3, False)])
def test_padding_puts_the_channels_last_if_they_fill_vectors_on_the_way_to_a_product(channels, is_transposed):
    feeds = {"x": normal(1, channels, 20, 20)}
    nodes = [node("Conv", "x d", "c", group=channels, pads=[1] * 4), node("Conv", "c w")]
    weights = {"d": normal(channels, 1, 3, 3), "w": normal(2, channels, 1, 1)}
    proto = model(nodes, feeds, constants=weights)
    assert ("transposed tile" in printed("schedule", proto)) == is_transposed
    check(proto, feeds, atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 9, 37), (1, 70, 130)])
def test_a_nest_stores_whole_vectors_and_they_are_transposed_after(every_target, shape):
    feeds = {"x": normal(*shape)}
    proto = model([node("Tanh", "x", "t"), node("Transpose", "t", perm=[0, 2, 1])], feeds)
    assert "kernel transpose" in printed("schedule", proto)
    check(proto, feeds, engines=["native"])
