"""Maps a JSON Lines or Parquet data set through one engine per GPU of a Ray cluster.

Flags after `--` go to `specflow batch`.
"""

import argparse
import codecs
import io
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from specflow._native import unique_names

from .installed import BINARY_HELP, needs_extra
from .ray_engine import Engine

with needs_extra("ray"):
    import pyarrow as pa
    import ray.data
    from ray.data.datasource import BlockBasedFileDatasink

ROWS = pa.schema({"row": pa.large_binary()})
# Results differ in their fields, and a table's columns must not.
RESULTS = pa.schema({"custom_id": pa.string(), "error": pa.string(), "result": pa.large_string()})
QUOTED_BYTES = 200


def read_rows(path: str) -> ray.data.Dataset:
    """A file or a folder, as lines of JSON. They stay bytes, so that a bad one becomes an error row."""
    if path.lower().rstrip("/").endswith(".parquet"):
        return ray.data.read_parquet(path).map_batches(encode_records, batch_format="pyarrow")
    return ray.data.read_binary_files(path).map_batches(split_lines, batch_format="pyarrow")


def encode_records(records: pa.Table) -> pa.Table:
    return pa.table([[json.dumps(record, default=str).encode() for record in records.to_pylist()]], schema=ROWS)


def split_lines(files: pa.Table) -> Iterator[pa.Table]:
    for content in files["bytes"].to_pylist():
        lines = (line.strip().removeprefix(codecs.BOM_UTF8).strip() for line in io.BytesIO(content))
        yield pa.table([[line for line in lines if line]], schema=ROWS)


def check_names(rows: ray.data.Dataset) -> None:
    """No engine sees every row, so none can tell that two share an id or an output."""
    seen: set[tuple[str, int]] = set()
    for row in rows.iter_rows():
        for field, key, spelling in unique_names(row["row"]):
            if (field, key) in seen:
                raise ValueError(f"two rows have the {field} {spelling}")
            seen.add((field, key))
    if not seen:
        raise ValueError("no row has a custom_id: the input must be JSON Lines in UTF-8, or end in .parquet")


class Worker:
    def __init__(self, binary: str | None, flags: Sequence[str]) -> None:
        self.engine = Engine(binary, flags)

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = batch["row"].to_pylist()
        return pa.Table.from_pylist(list(map(tabulate, rows, self.engine.run(rows))), schema=RESULTS)


def tabulate(row: bytes, result: dict[str, Any]) -> dict[str, str | None]:
    custom_id, error = result["custom_id"], result.get("error")
    if custom_id is None:
        result["row"] = row[:QUOTED_BYTES].decode(errors="replace")
    return {
        "custom_id": None if custom_id is None else str(custom_id),
        "error": error and error["message"],
        "result": json.dumps(result),
    }


def infer(
    rows: ray.data.Dataset, binary: str | None, flags: Sequence[str], workers: int, batch_size: int, gpus: int = 1
) -> ray.data.Dataset:
    """Ray runs a lost batch again, and the results are the same, since a row's seed comes from its id."""
    return rows.repartition(target_num_rows_per_block=batch_size).map_batches(
        Worker,
        fn_constructor_args=(binary, flags),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_gpus=gpus,
        batch_size=batch_size,
        batch_format="pyarrow",
    )


class JsonLines(BlockBasedFileDatasink):
    def write_block_to_file(self, block: Any, file: pa.NativeFile) -> None:
        file.write("".join(f"{line}\n" for line in block.to_arrow()["result"].to_pylist()).encode())


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-i", "--input", required=True, help="a file or a folder; Parquet if it ends in .parquet")
    parser.add_argument("-o", "--output", required=True, help="a new folder that every node can write to")
    parser.add_argument("--format", choices=["jsonl", "parquet"], default="jsonl", help="of the results")
    parser.add_argument("--binary", help=BINARY_HELP)
    parser.add_argument("--workers", type=int, required=True, help="how many engines, each with one GPU")
    parser.add_argument("--batch-size", type=int, default=1024, help="the rows that an engine gets at a time")
    parser.add_argument("--pictures", help="where relative paths of pictures start (default: the input's folder)")
    parser.add_argument("--cpu", action="store_true", help="use no GPUs")
    parser.add_argument("flags", nargs="*", help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)

    source = Path(arguments.input).absolute()
    pictures = arguments.pictures or (source if source.is_dir() else source.parent)
    flags = ["--pictures", str(pictures), *(["--device", "cpu"] if arguments.cpu else []), *arguments.flags]
    rows = read_rows(arguments.input)
    check_names(rows)
    results = infer(rows, arguments.binary, flags, arguments.workers, arguments.batch_size, int(not arguments.cpu))
    # Files beside those of an earlier run would repeat its rows.
    if arguments.format == "parquet":
        results.write_parquet(arguments.output, mode=ray.data.SaveMode.ERROR)
    else:
        results.write_datasink(JsonLines(arguments.output, file_format="jsonl", mode=ray.data.SaveMode.ERROR))


if __name__ == "__main__":
    main(sys.argv[1:])
