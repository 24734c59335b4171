import json
import math

from tests.support.run_folders import append, history, put, save
from watcher.cli.main import main


def rows(capsys, *arguments):
    code = main(["rows", *map(str, arguments)])
    printed = capsys.readouterr()
    return code, list(map(json.loads, printed.out.splitlines())), printed.err


def test_a_checkpoints_rows(tmp_path, capsys):
    logged = [*history(20), {"step": 20, "eval_loss": 0.5}]
    save(tmp_path, logged)
    assert rows(capsys, tmp_path) == (0, logged, "")


def test_the_loss_shows_under_both_names_and_nan_is_text(tmp_path, capsys):
    path = append(tmp_path / "mine.jsonl", [{"iter": 3, "lm loss": math.nan}], 1)
    assert rows(capsys, path)[1] == [{"step": 3, "loss": "NaN", "iter": 3, "lm loss": "NaN"}]


def test_following_the_note_of_a_log_with_no_known_loss(tmp_path, capsys):
    run = append(tmp_path / "run/trainer_log.jsonl", [{"step": 3, "ctc_loss": 2.0}], 1).parent
    code, printed, said = rows(capsys, run)
    assert (code, printed) == (0, [{"step": 3, "ctc_loss": 2}])
    config = put(tmp_path / "w.yaml", f"watch:\n  - path: run\n    {said.split('`')[1]}\n")
    assert rows(capsys, run, "--config", config) == (0, [{"step": 3, "loss": 2, "ctc_loss": 2}], "")


def test_what_cannot_be_read_is_refused(tmp_path, capsys):
    code, printed, said = rows(capsys, put(tmp_path / "mine.csv", "nothing here\n"))
    assert (code, printed) == (2, [])
    assert "mine.csv: holds no complete row" in said
