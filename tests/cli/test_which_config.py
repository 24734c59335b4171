"""Every command about a run finds the same config."""

import pytest

from tests.support.runs import save
from watcher.cli.main import main
from watcher.config.watch_paths import watch_of
from watcher.launcher.options import load_settings

OFF = "rules: {non_finite: off, loss_spike: off, loss_divergence: off}\n"


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("watched/a", "other/b"):
        save(tmp_path / name, 100)
        save(tmp_path / name, 200, nan_at=180)


def answers(capsys, run, *config):
    code = main(["check", run, *config])
    capsys.readouterr()
    main(["last-good", run, *config])
    return code, capsys.readouterr().out.strip().rpartition("-")[2]


def test_a_named_config_needs_no_watch_and_holds_for_every_run(tmp_path, capsys):
    (tmp_path / "rules.yaml").write_text(OFF)
    assert answers(capsys, "other/b") == (1, "100")
    assert answers(capsys, "other/b", "--config", "rules.yaml") == (0, "200")


def test_a_found_config_holds_for_the_runs_that_it_watches(tmp_path, capsys):
    (tmp_path / "link").symlink_to("watched")
    (tmp_path / "watcher.yaml").write_text(f"watch: link\nstop: true\n{OFF}")
    assert answers(capsys, "link/a") == answers(capsys, "watched/a") == (0, "200")
    assert answers(capsys, "other/b") == (1, "100")
    settings, _ = load_settings(None, [])
    watched, other = (watch_of(settings, str(tmp_path / n)) for n in ("watched/a", "other/b"))
    assert (watched.rules.non_finite.enabled, watched.stop) == (False, ())
    assert other.rules.non_finite.enabled


def test_a_broken_config_that_was_only_found_is_named_and_passed_over(tmp_path, capsys):
    (tmp_path / "watcher.yaml").write_text("wtach: [")
    assert main(["check", "other/b"]) == 1
    assert "ignoring ./watcher.yaml" in capsys.readouterr().err
