import json
import math
import os

import pytest

from tests.support.run_folders import Follower, Rewind, dump, history, put, read, state, steps
from watcher.files.content import MAX_BYTES
from watcher.model.snapshot import Ending

ROWS = [
    *history(50),
    {"epoch": 50 / 128, "eval_loss": 1.5, "step": 50},
    *history(70, first=60),
    {"epoch": 75 / 128, "eval_loss": math.inf, "step": 75},
    {"epoch": 80 / 128, "grad_norm": math.nan, "loss": 0.0, "step": 80},
]
CLEAN = dump(state(ROWS))


def with_rows(change):
    return dump(state([change(row) for row in ROWS], step=80))


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


def figures(seen):
    assert seen.problem is None
    return repr([(row.step, row.loss, row.grad_norm, row.evals) for row in seen.rows]), seen.step


FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "latin-1": CLEAN.replace("{", '{"name": "café",').encode("latin-1"),
    "one line": json.dumps(state(ROWS), separators=(",", ":")),
    "text around": f'Run [1] {{"a": 1}}\n```json\n{CLEAN}```\nAny idea?',
    "bare list": json.dumps(ROWS),
    "bare list in text": f"history:\n{json.dumps(ROWS, indent=1)}\nthanks",
    "a row a line": "".join(json.dumps(row) + "\n" for row in ROWS),
    "a later list of objects": dump(state(ROWS, trials=[{"a": 1}])),
    "null rows": dump(state([None, *ROWS, None], step=80)),
    "quoted numbers": with_rows(lambda row: {k: str(v) for k, v in row.items()}),
    "float steps": with_rows(lambda row: row | {"step": float(row["step"])}),
    "nulls": with_rows(lambda row: {"loss": None, "eval_loss": None, "train_loss": None} | row),
    "nested": with_rows(lambda row: row | {"eval_x": {"a": 1, "b": 2}, "text": ["a", "b"]}),
    "wrapped": with_rows(lambda row: {k: [v] for k, v in row.items()}),
    "no steps": with_rows(lambda row: without(row, "step")),
    "some steps": with_rows(lambda row: without(row, "step") if row["step"] == 30 else row),
    "global_step": with_rows(lambda row: without(row, "step") | {"global_step": row["step"]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(tmp_path, form):
    clean = read(put(tmp_path / "clean.json", CLEAN))
    seen = read(put(tmp_path / "form.json", FORMS[form]))
    seen.rows += seen.live_rows
    assert steps(clean.rows) == [row["step"] for row in ROWS]
    assert figures(seen) == figures(clean)
    assert bool(seen.notes) == ("text" in form)


def test_steps_come_from_the_cadence_where_epochs_are_rounded_or_absent(tmp_path):
    rows = [{"loss": 1.0, "epoch": round(step / 5000, 2)} for step in range(10, 201, 10)]
    for each in (rows, [without(row, "epoch") for row in rows]):
        path = put(tmp_path / "x.json", dump(state(each, step=200, epoch=0.04)))
        assert steps(read(path).rows) == list(range(10, 201, 10))


FAULTS = [
    ("", "empty"),
    (" \n", "empty"),
    (CLEAN[:200], "cut short"),
    (CLEAN[:-20], "cut short"),
    ("title\n" + CLEAN[:-20], "cut short"),
    ("title\n" + json.dumps(ROWS)[:-20], "cut short"),
    (CLEAN[:700] + "\0" * 50, "cut short"),
    (CLEAN.replace('"step": 30', '"step": 30 30'), "not valid JSON at line 21"),
    (bytes(range(256)), "binary"),
    ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    ("<html></html>", "not JSON"),
    ('{"architectures": []}', "no log_history"),
    ("12", "no log_history"),
    ('{"log_history": {}}', "not a list"),
    ('{"log_history": [1, 2]}', "no logged rows"),
    ("[]", "no logged rows"),
    ('[{"id": 1}]', "no loss"),
    ("[" * 100_000, "nested more than"),
    ('{"log_history": [{"a": ' + "[" * 300 + "]" * 300 + "}]}", "nested more than"),
    (json.dumps([{"loss": 1, "step": 1, f"k{n}": 1} for n in range(10_001)]), "different keys"),
]


@pytest.mark.parametrize(("content", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    path = put(tmp_path / "trainer_state.json", content)
    seen = read(tmp_path)
    assert seen.problem.startswith(f"{path}: ")
    assert cause in seen.problem.removeprefix(str(path))
    assert (seen.rows, seen.saving) == ([], False)


def oversized(path):
    os.truncate(put(path, " " * 1000), MAX_BYTES + 1)


@pytest.mark.parametrize("name", ["trainer_state.json", "checkpoint-5/trainer_state.json"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.symlink_to(path.name), "too many levels"),
        (lambda path: path.symlink_to("gone"), "no such file"),
        (oversized, "larger than the limit"),
    ],
)
def test_odd_files_neither_hang_nor_raise(tmp_path, name, make, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    make(tmp_path / name)
    assert cause in read(tmp_path).problem


def test_extreme_numbers_stay_storable(tmp_path):
    rows = [{"step": 1, "loss": 1}, {"step": 10**30, "loss": 10**400}, {"step": -1, "loss": True}]
    put(
        tmp_path / "trainer_state.json",
        dump({"log_history": rows, "global_step": 10**30, "max_steps": -1}),
    )
    seen = Follower(tmp_path).look()
    assert [(row.step, row.loss) for row in seen.rows] == [(1, 1), (2, math.inf), (2, None)]
    assert seen.max_steps is None


def test_a_summary_finishes_a_bare_list(tmp_path):
    rows = [*history(50), {"train_loss": 2.0, "train_runtime": 9.0, "step": 50}]
    assert read(put(tmp_path / "x", json.dumps(rows[:-1]))).ending is None
    assert read(put(tmp_path / "x", json.dumps(rows))).ending is Ending.FINISHED


def test_a_list_of_sidecar_rows_knows_its_last_step(tmp_path):
    rows = [{"loss": 1.0, "global_step/max_steps": f"{step}/7"} for step in (3, 7)]
    seen = read(put(tmp_path / "x", json.dumps(rows)))
    assert (steps(seen.rows), seen.max_steps, seen.ending) == ([3, 7], 7, Ending.FINISHED)


@pytest.mark.parametrize("encode", [dump, json.dumps, lambda document: "title\n" + dump(document)])
def test_only_new_rows_are_given_and_a_one_byte_edit_is_noticed(tmp_path, encode):
    path, follower = tmp_path / "trainer_state.json", Follower(tmp_path)
    put(path, encode(state(history(50))), at=1)
    follower.look()
    put(path, text := encode(state(history(70))), at=2)
    seen = follower.look()
    assert (seen.rewind, steps(seen.rows)) == (Rewind.NOTHING, [60, 70])
    put(path, text, at=3)
    seen = follower.look()
    assert (seen.rewind, seen.rows) == (Rewind.NOTHING, [])
    put(path, text.replace('"step": 30', '"step": 31'), at=4)
    seen = follower.look()
    assert (seen.rewind, seen.new_run, len(seen.rows)) == (Rewind.EVERYTHING, False, 7)
