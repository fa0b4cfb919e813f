"""Judge the engines, inference, onnxruntime and sanitized exports on random graphs.

With --damage, check instead that damaged copies of each are refused with a message, or run.

A line `terminate called` is no failure: it comes from the process that is set apart for onnxruntime.
To look into a seed that fails: ONNXKILN_TEST_GRAPHS=7-8 pytest tests/compiler/test_random_graphs.py
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from queue import SimpleQueue

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each core has a worker already
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from compiler import damage, test_quantized_graphs, trial
from streams import test_along

from onnxkiln.ort.options import usable_cores

SECONDS_FOR_A_GRAPH = 300
OTHER_KINDS_EVERY = 25
GRAPHS_FOR_A_WORKER = 500
GRAPHS_FOR_A_CACHE = 50  # so that none reaches its size limit


def any_kind(seed, folder):
    """Some seeds also bring a quantised network, or a model of signals as a stream."""
    notes = trial.trial(seed, folder)
    if seed % OTHER_KINDS_EVERY == 2:
        test_quantized_graphs.test_each_layer_is_within_a_step_of_its_float_result(seed)
        notes["a quantised network besides"] += 1
    if seed % OTHER_KINDS_EVERY == 3:
        proto, feeds, cuts = test_along.random_stack(seed)
        test_along.check_blocks(
            proto, feeds, cuts=cuts, engines=["numpy", "native"], whole=test_along.in_one_run
        )
        notes["a stream besides"] += 1
    return notes


def attempt(check, seed, scratch, caches):
    """In a worker: what the check counted, or the failure as text."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_FOR_A_GRAPH, exit=True)
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            os.environ["ONNXKILN_CACHE_DIR"] = str(Path(caches or folder, f"{seed // GRAPHS_FOR_A_CACHE}"))
            return check(seed, Path(folder))
    except Exception:
        return traceback.format_exc(limit=-2, chain=False)
    finally:
        faulthandler.cancel_dump_traceback_later()


def new_worker():
    """A pool of one, so that a crash is known to belong to one seed."""
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=GRAPHS_FOR_A_WORKER
    )


def outcomes(check, seeds, jobs, caches):
    idle = SimpleQueue()
    for _ in range(jobs):
        idle.put(new_worker())

    def outcome(seed):
        worker = idle.get()
        try:
            return worker.submit(attempt, check, seed, scratch, caches).result()
        except BrokenProcessPool:
            worker = new_worker()
            return "the worker crashed, or ran out of time"
        finally:
            idle.put(worker)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as threads:
        yield from zip(seeds, threads.map(outcome, seeds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=10_000, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="processes; by default one a core")
    parser.add_argument(
        "--keep", type=Path, help="a folder for libraries, so that a rerun compiles only new C"
    )
    parser.add_argument("--damage", action="store_true", help=f"try {damage.COPIES} damaged copies of each")
    args = parser.parse_args()
    check, heading = (damage.trial, "Copies") if args.damage else (any_kind, "Graphs judged in")
    totals, failed, start = Counter(), [], time.monotonic()
    for seed, outcome in outcomes(check, range(args.first, args.first + args.graphs), args.jobs, args.keep):
        if isinstance(outcome, str):
            failed.append(seed)
            print(f"seed {seed} failed: {outcome}", flush=True)
        else:
            totals += outcome
        if (done := seed - args.first + 1) % 100 == 0:
            print(f"{done} of {args.graphs} graphs, {len(failed)} failed", file=sys.stderr)
    print(f"{args.graphs} graphs in {time.monotonic() - start:.0f} s. {heading}:")
    for name in sorted(totals, key=lambda name: (name.startswith("no "), -totals[name])):
        print(f"{totals[name]:8}  {name}")
    print("Failing seeds:", *failed or ["none"])
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
