"""An endless loop ends when its options say so, or at Ctrl-C, and the session stays usable."""

import signal
import threading

import numpy as np
import pytest
from support import assert_same, graph, model, node, port

import onnxkiln

FOREVER, THRICE = ({"n": np.array(n), "x": np.float32([0])} for n in (2**62, 3))


@pytest.fixture(params=["native", "numpy"])
def session(request):
    body = graph(
        [node("Add", "s one", "t")], [port("i", np.int64, []), port("go", bool, []), port("s")], "go t"
    )
    proto = model([node("Loop", "n _ x", body=body)], THRICE, constants={"one": np.float32(1)})
    return onnxkiln.InferenceSession(proto, engine=request.param)


def test_terminate_stops_only_the_runs_that_have_those_options(session):
    options = onnxkiln.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    for feeds in (FOREVER, THRICE):
        with pytest.raises(onnxkiln.TerminatedError, match="terminate"):
            session.run(None, feeds, options)
    assert_same(session.run(None, THRICE), [np.float32([3])])
    options.terminate = False
    assert_same(session.run(None, THRICE, options), [np.float32([3])])


def test_a_signal_stops_it(session):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            session.run(None, FOREVER)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_same(session.run(None, THRICE), [np.float32([3])])
