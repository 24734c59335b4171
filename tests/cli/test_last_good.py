"""Which checkpoint `last-good`, a message and `keep_last_good` choose."""

import math
import shutil

import pytest

from tests.support.daemon import Stepped, watcher
from tests.support.runs import history, save


def saved(run, losses, steps, every=500):
    """The loss falls at first, since a run that never learned has no good checkpoint."""
    rows = [{"step": n * every, "loss": loss + 0.5**n} for n, loss in enumerate(losses, 1)]
    for step in steps:
        save(run, step, rows=rows[: step // every], max_steps=100_000, at=step)


def save_as_nan_begins(run, step):
    """The loss of the window in which NaN begins is still finite."""
    rows = history(step)
    rows[-1]["grad_norm"] = math.nan
    save(run, step, rows=rows)


def last_good(run, *options):
    return watcher("last-good", run, *options).stdout.strip().rpartition("checkpoint-")[2]


@pytest.mark.parametrize(("calm_rows", "expected"), [(1, "9500"), (3, "11500"), (8, "14000")])
def test_a_checkpoint_after_a_spike_counts_once_the_loss_is_back(tmp_path, calm_rows, expected):
    saved(tmp_path, [1.0] * 19 + [1.6] + [1.0] * calm_rows, (9500, 10000, 10000 + 500 * calm_rows))
    assert last_good(tmp_path) == expected


def test_a_second_spike_is_traced_back_to_the_calm_after_the_first(tmp_path):
    saved(tmp_path, [1.0] * 19 + [1.6] + [1.0] * 9 + [3.0], (10000, 11000, 15000))
    assert last_good(tmp_path) == "11000"


def test_a_relapse_takes_the_calm_back(tmp_path):
    saved(tmp_path, [1.0] * 19 + [1.6] + [1.0] * 4 + [3.0], (9500, 12000, 12500))
    assert last_good(tmp_path) == "9500"


def test_a_checkpoint_in_doubt_is_the_last_resort(tmp_path):
    save_as_nan_begins(tmp_path, 175)
    assert last_good(tmp_path) == "175"
    save(tmp_path, 150, at=1)
    assert last_good(tmp_path) == "150"


def test_a_spike_in_the_first_rows_holds_checkpoints_back_until_it_passes(tmp_path):
    losses = [2.0, 1.9, 15.0, 1.8, 1.8, 1.7]
    saved(tmp_path, losses, (20, 30), every=10)
    assert last_good(tmp_path) == "20"
    saved(tmp_path, losses, (60,), every=10)
    assert last_good(tmp_path) == "60"


def test_the_rules_can_come_from_a_config(tmp_path):
    run, config = tmp_path / "run", tmp_path / "cfg.yaml"
    saved(run, [1.0] * 19 + [1.4], (9500, 10000))
    config.write_text("watch: .\nnotify: ${UNSET_URL}\nrules: {loss_spike: {sensitivity: low}}\n")
    assert (last_good(run), last_good(run, "--config", config)) == ("9500", "10000")


def test_a_stall_message_passes_over_a_checkpoint_in_doubt(tmp_path, mail):
    save(tmp_path / "gpt", 150)
    save_as_nan_begins(tmp_path / "gpt", 175)
    with Stepped(tmp_path, notify=mail.url, rules={"stall": {"after": "2s"}}) as daemon:
        (tmp_path / "gpt").rename(daemon.runs / "gpt")
        daemon.wait_for(lambda: mail.messages)
    assert "checkpoint-150" in mail.messages[0].text
    assert "checkpoint-175" not in mail.messages[0].text


def test_checkpoints_in_doubt_do_not_push_out_the_kept_one(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, keep_last_good=True) as daemon:
        run, rows = daemon.runs / "gpt", history(165)
        for row in rows[-3:]:
            row["grad_norm"] = math.nan
        for step in (150, 155, 160, 165):
            save(run, step, rows=rows[: step // 5])
            daemon.wait_for((run / f"_watcher-kept/checkpoint-{step}").exists)
            daemon.catch_up()
        shutil.rmtree(run / "checkpoint-150")
        assert last_good(run) == "150"


def test_a_critical_custom_rule_condemns_later_checkpoints_for_every_command(tmp_path):
    def rows(step):
        return [row | {"kl": 50 if row["step"] >= 175 else 1} for row in history(step)]

    rule = {"name": "kl_too_high", "when": "kl > 10", "severity": "critical"}
    with Stepped(tmp_path, custom_rules=[rule], keep_last_good=True) as daemon:
        run = daemon.runs / "grpo"
        kept = run / "_watcher-kept/checkpoint-150"
        save(run, 150, rows=rows(150))
        daemon.wait_for(kept.exists)
        for step in (200, 250, 300, 350):
            save(run, step, rows=rows(step), max_steps=350)
            daemon.wait_for_step("grpo", step)
            daemon.catch_up()
        shutil.rmtree(run / "checkpoint-150")
        daemon.catch_up()
    assert list(kept.parent.glob("checkpoint-*")) == [kept]
    assert last_good(run, "--config", daemon.config) == "150"
    found = watcher("last-good", run, cwd=tmp_path)
    assert (found.stdout, "using" in found.stderr) == (f"{kept}\n", True)
    assert str(kept) in watcher("check", run, "--config", daemon.config, "--format", "json").stdout


def test_a_run_that_never_learned_has_no_good_checkpoint(tmp_path):
    save(tmp_path, 500, rows=[row | {"loss": 10.825} for row in history(500)])
    refused = watcher("last-good", tmp_path)
    assert (refused.returncode, refused.stdout, "never learned" in refused.stderr) == (1, "", True)
    assert watcher("rollback", tmp_path / "checkpoint-500", "--dry-run").returncode == 0
