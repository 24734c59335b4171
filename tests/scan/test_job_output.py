"""Which printed logs a scan reads, and as which run's."""

import json

import pytest

from tests.support import events
from tests.support.run_folders import append, factory_line, history, put, read, read_run, save
from tests.support.trackers import logged, wandb_run
from watcher.scan.discovery import Finder, find_targets
from watcher.settings import RunLayout


def printed(rows):
    return "".join(f"step {row['step']} | loss {row['loss']:.4f}\n" for row in rows)


TRAINING, OTHER = printed(history(300)), printed(history(300, offset=1))


def found(root):
    runs = Finder(str(root)).scan().runs
    return {
        run[len(str(root)) + 1 :]: [file.path.rpartition("/")[2] for file in files.logs]
        for run, files in runs.items()
    }


@pytest.mark.parametrize(
    ("names", "runs"),
    [
        (["a/train.log"], {"a": ["train.log"]}),
        (["a/logs/output.txt"], {"a": ["output.txt"]}),
        (["a/train.log", "a/nohup.out"], {"a": ["nohup.out"]}),
        (["a/rank0.log", "a/rank1.log"], {"a": ["rank0.log"]}),
        (["j-1.err", "j-1.out"], {"j-1.err": ["j-1.err"]}),
        (["slurm-1.out", "slurm-2.out"], {f"slurm-{n}.out": [f"slurm-{n}.out"] for n in (1, 2)}),
        (["a/eval.log", "a/notes.md"], {}),
    ],
)
def test_one_job_is_one_run(tmp_path, names, runs):
    for name in names:
        put(tmp_path / name, TRAINING)
    assert found(tmp_path) == runs


@pytest.mark.parametrize(
    "text", ["", "5 packets transmitted, 0% packet loss\n", "GET / 200 0.5\n" * 99, "\0\1\2" * 99]
)
def test_output_makes_no_run_until_it_shows_training(tmp_path, text):
    finder = Finder(str(tmp_path))
    path = put(tmp_path / "a/train.log", text)
    assert finder.scan().runs == {}
    put(path, "Downloading\n" * 50_000 + TRAINING, mode="ab")
    assert list(finder.scan().runs) == [str(path.parent)]
    assert len(read(path.parent).live_rows) == 30


STRUCTURED = {
    "checkpoint": lambda run: save(run, history(50)),
    "sidecar": lambda run: append(run / "trainer_log.jsonl", map(factory_line, history(300)), 1),
    "events": lambda run: events.write(run, b"".join(map(events.trainer_row, history(300))), 1),
    "wandb": lambda run: wandb_run(run, [logged(row["step"], row) for row in history(300)]),
}


@pytest.mark.parametrize("kind", STRUCTURED)
@pytest.mark.parametrize("name", ["out/train.log", "slurm-7.out", "logs/job.7.log"])
def test_the_same_jobs_structured_log_is_read_instead(tmp_path, kind, name):
    STRUCTURED[kind](tmp_path / "out")
    without = found(tmp_path)
    put(tmp_path / name, TRAINING)
    assert found(tmp_path) == without


@pytest.mark.parametrize("kind", STRUCTURED)
def test_another_jobs_output_is_a_run_of_its_own(tmp_path, kind):
    STRUCTURED[kind](tmp_path / "out")
    put(tmp_path / "slurm-8.out", OTHER)
    assert found(tmp_path)["slurm-8.out"] == ["slurm-8.out"]


def test_output_leads_while_the_structured_log_has_no_loss(tmp_path):
    put(tmp_path / "train.log", TRAINING)
    put(tmp_path / "metrics.csv", "step,lr\n1,0.1\n")
    assert read(tmp_path).step == 300
    put(tmp_path / "metrics.csv", "step,loss\n10,2.0\n")
    assert read(tmp_path).step == 10


@pytest.mark.parametrize("name", ["a.log", "a.txt", "a"])
@pytest.mark.parametrize(
    "text",
    [
        'Config: {"lr": 0.1}\n{"seed": 1}\n{\n  "steps": 30\n}\n' + TRAINING,
        "".join(f"Step {row['step']}, loss: {row['loss']}, lr: 0.1\n" for row in history(300)),
        "step,loss\n" + "".join(f"{row['step']},{row['loss']}\n" for row in history(300)),
        "".join(json.dumps(row) + "\n" for row in history(300)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_named_file_is_known_by_its_content(tmp_path, name, text, encoding):
    seen = read(put(tmp_path / name, text.encode(encoding)))
    assert (len(seen.live_rows), seen.step, seen.problem) == (30, 300, None)


def test_structured_logs_that_the_user_names_are_all_read_whatever_their_names(tmp_path):
    append(tmp_path / "train.log", history(30), 1)
    put(tmp_path / "valid.log", "iter,val_loss\n20,1.5\n", at=1)
    (files,) = find_targets(str(tmp_path), RunLayout(logs=("*.log",)))
    rows = read_run(files, None)[0].live_rows
    assert [row.evals for row in rows if row.evals] == [{"val_loss": 1.5}]


def test_a_run_that_is_a_file_has_the_checkpoints_beside_it(tmp_path):
    put(tmp_path / "20260101_1200.log", TRAINING)
    saved = put(tmp_path / "checkpoints/step=5.ckpt")
    (files,) = find_targets(str(tmp_path))
    assert [each.path for each in files.other_checkpoints] == [str(saved)]
