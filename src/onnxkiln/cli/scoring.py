"""`onnxkiln score`."""

import time
from pathlib import Path
from typing import Any

import click

import onnxkiln
from onnxkiln.cli.common import PATH, echo_json, engine_option, json_option, one_line, threads_option


@click.command("score")
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="A .parquet or .csv file.")
@click.option("--keep", multiple=True, metavar="NAME", help="A column to carry through. Repeatable.")
@click.option("--column", "columns", multiple=True, metavar="NAME", help="A column to feed. Repeatable.")
@click.option(
    "--output-name", "output_names", multiple=True, metavar="NAME", help="A value to compute. Repeatable."
)
@click.option("--prefix", default="", help="Goes before the name of each column of scores.")
@click.option("--batch-size", type=click.IntRange(min=1), metavar="N", help="Rows in one run of the model.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the model on this Dask cluster.")
@click.option("--delimiter", metavar="CHAR", help=r"Between the cells of CSV, such as ';' or '\t'.")
@click.option("--decimal", metavar="CHAR", help="The decimal mark of CSV: '.', the default, or ','.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="The encoding of CSV; utf-8 by default.")
@click.option(
    "--skip-rows", type=click.IntRange(min=0), default=0, metavar="N", help="Lines above the header."
)
@engine_option
@threads_option
@json_option
def command(
    model: Path,
    data: Path,
    output: Path,
    delimiter: str | None,
    engine: str,
    threads: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Run MODEL on each row of DATA, a Parquet or CSV file or a folder of Parquet files."""
    score = onnxkiln.score  # which imports Arrow, before the clock starts
    start = time.perf_counter()
    settings = onnxkiln.SessionOptions(intra_op_num_threads=threads)
    session = onnxkiln.InferenceSession(model, settings, engine=engine)
    rows = score(session, data, output, delimiter="\t" if delimiter == r"\t" else delimiter, **options)
    if as_json:
        echo_json({"output": str(output), "rows": rows, "seconds": round(time.perf_counter() - start, 3)})
    else:
        click.echo(one_line(f"{output}: {rows:,} row{'s' * (rows != 1)}"))
