"""`check` on ten times the rows, in each format. Time and memory must grow no faster."""

import csv
import json
import sqlite3
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.history import rows, write
from benchmarks.measuring import JUDGED, WATCHER, at_most, cost, exit_status, scaled
from tests.support import events, trackers
from tests.support.run_folders import T0, put

USUAL = scaled(10_000)
FIGURES = ("loss", "grad_norm", "learning_rate")


def json_lines(folder, history):
    return put(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history))


def table(folder, history):
    path = put(folder / "metrics.csv", "")
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, history[0])
        writer.writeheader()
        writer.writerows(history)
    return path


def tensorboard(folder, history):
    return events.write(folder, b"".join(map(events.trainer_row, history)), 0)


def printed(folder, history):
    line = "step {step} | loss {loss:.4f} | norm {grad_norm:.4f} | lr {learning_rate:.3e}\n"
    return put(folder / "train.log", "".join(map(line.format_map, history)))


def wandb(folder, history):
    records = (trackers.logged(row["step"], {k: row[k] for k in FIGURES}) for row in history)
    return trackers.wandb_run(folder, records)


def mlflow_files(folder, history):
    store = trackers.FileStore(folder)
    for key in FIGURES:
        lines = (f"{(T0 + row['step']) * 1000} {row[key]} {row['step']}\n" for row in history)
        put(store.path / "metrics" / key, "".join(lines))
    return store.path


def mlflow_database(folder, history):
    store = trackers.Database(folder, run_id := "a" * 32)
    metrics = (
        (key, row[key], (T0 + row["step"]) * 1000, run_id, row["step"])
        for row in history
        for key in FIGURES
    )
    with closing(sqlite3.connect(store.file)) as connection, connection:
        connection.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?, ?, 0)", metrics)
    return store.file


WRITERS = {
    "JSON state": write,
    "JSON Lines": json_lines,
    "CSV": table,
    "TensorBoard": tensorboard,
    "printed": printed,
    "wandb": wandb,
    "MLflow files": mlflow_files,
    "MLflow database": mlflow_database,
}


def written(writer, folder, count):
    return writer(folder, [row for row in rows(count) if "loss" in row])


def check_cost(writer, count):
    """Another process writes the file, or its memory would count as `check`'s."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
        path = pool.submit(written, writer, Path(scratch, "run"), count).result()
        return cost(*WATCHER, "check", path, exit_codes=JUDGED)


if __name__ == "__main__":
    for name, writer in WRITERS.items():
        usual, large = check_cost(writer, USUAL), check_cost(writer, 10 * USUAL)
        print(f"{name}, {10 * USUAL:,} rows: {large.seconds:.2f} s, {large.megabytes:.0f} MB")
        at_most(10, large.seconds / usual.seconds, "x", "time against a tenth of the rows")
        at_most(10, large.megabytes / usual.megabytes, "x", "memory")
    sys.exit(exit_status())
