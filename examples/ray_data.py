"""Paints each prompt of a CSV file on a Ray cluster, with an orchestrator in each actor."""

import argparse
import io
from pathlib import Path

import pyarrow as pa
import ray
from pyarrow.csv import ConvertOptions

from omnistage import OmniError, Request, Result, SyncOrchestrator

ADDED = pa.schema({"caption": pa.string(), "png": pa.binary(), "error": pa.string()})


def cells(outcome: Result | OmniError) -> dict[str, str | bytes]:
    """Return the columns that a row gains. A row that failed gets only its error."""
    if isinstance(outcome, OmniError):
        return {"error": str(outcome)}
    outcome["painter"].images[0].save(png := io.BytesIO(), "PNG")
    return {"caption": outcome["caption"].value, "png": png.getvalue()}


class Painter:
    """An actor. The pipeline loads once, and its stages' processes end when the actor does."""

    def __init__(self) -> None:
        self.omni = SyncOrchestrator("quickstart")
        self.omni.start()

    def __call__(self, batch: pa.Table) -> pa.Table:
        # Each row has its own seed, so the picture is the same whichever actor paints it.
        requests = [Request(row["prompt"], seed=row["seed"]) for row in batch.to_pylist()]
        with self.omni.generate_many(requests) as outcomes:
            ended = {index: cells(outcome) for index, outcome in outcomes}
        added = pa.Table.from_pylist([ended[index] for index in range(len(batch))], ADDED)
        for name in ADDED.names:
            batch = batch.append_column(name, added[name])
        return batch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="a CSV file with the columns prompt and seed")
    parser.add_argument("out", type=Path, help="a folder for Parquet files")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cpus", type=float, default=1, help="for each actor")
    parser.add_argument("--gpus", type=float, default=0, help="for each actor")
    args = parser.parse_args()

    types = ConvertOptions(column_types={"prompt": pa.string(), "seed": pa.int64()})
    rows = ray.data.read_csv(str(args.rows.resolve()), convert_options=types)
    rows.repartition(target_num_rows_per_block=64).map_batches(
        Painter,
        batch_format="pyarrow",
        batch_size=64,  # at least the stages' max_batch_size, so that their batches fill
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_cpus=args.cpus,
        num_gpus=args.gpus,
    ).write_parquet(str(args.out.resolve()))
