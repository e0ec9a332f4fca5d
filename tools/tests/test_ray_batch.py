"""The Ray adapter against one plain `specflow batch`. Needs a release build."""

import json
import subprocess
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from engine import BINARY
from local_cluster import LocalCluster, local_cluster

from specflow_tools.ray_batch import main
from specflow_tools.ray_engine import Engine, EngineLostError

FLAGS = ["--device", "cpu", "--max-hops", "2", "--steps", "1", "--temperature", "3"]
cluster = pytest.fixture(local_cluster, scope="module", name="cluster")


def make_rows(count: int) -> list[dict[str, Any]]:
    return [{"custom_id": f"row\u2028{index}", "level": "SF\nHG"} for index in range(count)]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows), encoding="utf-8-sig")
    return path


def run_on_ray(source: Path, output: Path, *options: str) -> None:
    common = ["--workers", "2", "--batch-size", "8"]
    main(["-i", str(source), "-o", str(output), *common, *options, "--", *FLAGS])


def comparable(lines: Iterable[str | bytes]) -> list[dict[str, Any]]:
    results = [json.loads(line) | {"seconds": None, "flops": None, "line": None} for line in lines]
    return sorted(results, key=lambda result: str(result["custom_id"]))


def run_alone(source: Path) -> list[dict[str, Any]]:
    run = subprocess.run([BINARY, "batch", "-i", source, "-o", "-", *FLAGS], capture_output=True, check=False)
    return comparable(run.stdout.splitlines())


def read_results(folder: Path) -> list[bytes]:
    return [line for file in folder.glob("*.jsonl") for line in file.read_bytes().splitlines()]


def test_losing_one_of_two_workers_loses_and_repeats_nothing(cluster: LocalCluster, tmp_path: Path) -> None:
    source, output = write_rows(tmp_path / "in.jsonl", make_rows(400)), tmp_path / "out"
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run_on_ray, source, output)
        while len(read_results(output)) < 40 and not job.done():
            time.sleep(0.02)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        written_at_the_kill = len(read_results(output))
        # Ray keeps the lost worker's batches until there is a GPU to restart it on.
        cluster.add_worker()
        job.result()
    assert written_at_the_kill < 400
    results = comparable(read_results(output))
    assert len(results) == 400
    assert results == run_alone(source)


@pytest.mark.usefixtures("cluster")
def test_parquet_gives_the_same_results_and_an_old_output_is_refused(tmp_path: Path) -> None:
    rows = [{"custom_id": "bad", "level": "SF\nHG", "steps": 0}, *make_rows(10)]
    source, output = tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.Table.from_pylist(rows), source)
    run_on_ray(source, output, "--format", "parquet", "--binary", BINARY)
    table = pq.read_table(output)
    assert comparable(table["result"].to_pylist()) == run_alone(write_rows(tmp_path / "in.jsonl", rows))
    assert table.drop_null()["custom_id"].to_pylist() == ["bad"]
    for kind in ("parquet", "jsonl"):
        with pytest.raises(ValueError, match="already exists"):
            run_on_ray(source, output, "--format", kind)


@pytest.mark.usefixtures("cluster")
def test_a_repeated_id_or_output_is_refused_before_any_work(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="two rows have the custom_id"):
        run_on_ray(write_rows(tmp_path / "in.jsonl", make_rows(2) * 2), tmp_path / "out")
    edits = [{"custom_id": 1, "output": "a.png", "n": 2}, {"custom_id": 2, "output": "./A-1.png"}]
    with pytest.raises(ValueError, match="two rows have the output"):
        run_on_ray(write_rows(tmp_path / "in.jsonl", edits), tmp_path / "out")


def test_an_engine_is_kept_between_batches_and_replaced_when_killed() -> None:
    engine, rows = Engine(None, FLAGS), [json.dumps(make_rows(1)[0]).encode(), b"\xff not a row"]
    process, runs = engine.process, [engine.run(rows), engine.run(rows)]
    assert engine.process is process
    process.kill()
    runs.append(engine.run(rows))
    assert all(good["thoughts"] == runs[0][0]["thoughts"] and "UTF-8" in bad["error"]["message"] for good, bad in runs)


def test_an_engine_that_cannot_start_fails_the_job() -> None:
    with pytest.raises(EngineLostError, match="status 2"):
        Engine(BINARY, ["--steps", "0"]).run([b"{}"])
