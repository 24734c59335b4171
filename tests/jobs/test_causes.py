import json
import os

from tests.support.job_logs import OOM, append, raised
from watcher.cli.main import main


def test_a_run_that_only_the_config_shows_is_not_blamed_for_an_earlier_error(tmp_path, capsys):
    run, config = tmp_path / "runs/gpt", tmp_path / "watcher.yaml"
    config.write_text("watch: [{path: runs, logs: [own.jsonl]}]")
    append(run / "train.log", raised(OOM))
    os.utime(run / "train.log", (1e9, 1e9))
    append(run / "own.jsonl", "".join(json.dumps({"step": n, "loss": 2}) + "\n" for n in (1, 2)))
    assert main(["why", str(run), "--config", str(config)]) == 0
    assert "No failure shows, at step 2" in capsys.readouterr().out
