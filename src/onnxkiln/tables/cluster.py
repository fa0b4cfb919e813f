"""Scoring on Dask.

The model travels as a task that gives its pickle, and rows as the arguments of tasks. The scheduler keeps
both, so it can run again whatever a lost worker held, which it could not do with scattered data.
"""

import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import dask
import distributed

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError, OnnxkilnError
from onnxkiln.tables.job import Job
from onnxkiln.tables.predictor import Predictor

_unpickled = lru_cache(maxsize=4)(pickle.loads)
_opening = threading.Lock()


def map_partitions(score: Callable[[Job, Any], Any], job: Job, frame: Any) -> Any:
    pickled = dask.delayed(pickle.dumps(job), traverse=False)
    return frame.map_partitions(_score_partition, score, pickled, meta=score(job, frame._meta))


@contextmanager
def workers(predictor: Predictor, address: str) -> Iterator[tuple[Callable[[Any], Any], Callable[[], int]]]:
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    try:
        with client:
            pickled = client.submit(bytes, pickle.dumps(predictor), pure=False)
            yield (
                lambda feeds: client.submit(_predict, pickled, feeds, pure=False),
                lambda: 2 * max(2, sum(client.nthreads().values())),
            )
    except (distributed.KilledWorker, CancelledError, OSError) as error:
        raise OnnxkilnError(f"the Dask cluster at {address} could not finish: {error}") from error


def _opened(pickled: bytes) -> Any:
    """Unpickling a session compiles it, which a worker does once for all its threads and tasks."""
    with _opening:
        return _unpickled(pickled)


def _predict(pickled: bytes, feeds: dict[str, Array]) -> Any:
    return _opened(pickled)(feeds)


def _score_partition(partition: Any, score: Callable[[Job, Any], Any], pickled: bytes) -> Any:
    return score(_opened(pickled), partition)
