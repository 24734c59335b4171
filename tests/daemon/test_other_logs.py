"""Event files and scripts' own logs, through the real daemon."""

import math
import time

from tests.daemon.test_upgrade import upgraded
from tests.support import events
from tests.support.daemon import Stepped, titles
from tests.support.run_folders import T0, append, put
from tests.support.runs import history
from watcher.logs.tailer import PORTION_ROWS

HOUR = 3600


def dead_lightning_run(folder, written_at):
    rows = [{"train_loss": 2.0 if step < 10 else math.nan} for step in range(12)]
    content = b"".join(events.scalars(step, row) for step, row in enumerate(rows))
    events.write(folder / "lightning_logs/version_0", content, written_at - T0)


def test_event_files_from_before_an_upgrade_page_nobody(tmp_path, mail):
    daemon, now = upgraded(tmp_path, mail, after=3 * HOUR)
    dead_lightning_run(daemon.runs / "old", now - 2 * HOUR)
    with daemon:
        daemon.wait_for_step("old/lightning_logs/version_0", 11)
        dead_lightning_run(daemon.runs / "new", now + HOUR)
        daemon.wait_for(lambda: any("new/" in title for title in titles(mail)))
        daemon.catch_up()
    assert [title for title in titles(mail) if "old/" in title] == []


def test_a_new_logs_setting_pages_nobody_about_old_runs(tmp_path, mail):
    notify = {"notify": {"mail": mail.url}, "rules": {"stall": {"after": "1s"}}}
    with Stepped(tmp_path, **notify) as daemon:
        lines = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": math.nan}]
        append(daemon.runs / "old/mine.jsonl", lines, time.time() - T0)
        daemon.advance(60)
        daemon.configure(watch=[{"path": str(daemon.runs), "logs": ["mine.jsonl"]}], **notify)
        daemon.reload()
        daemon.wait_for_step("old", 2)
        daemon.catch_up()
    assert titles(mail) == []


def test_a_run_with_no_known_loss_is_listed_as_blind(tmp_path):
    with Stepped(tmp_path) as daemon:
        put(daemon.runs / "ctc/lightning_logs/version_0/metrics.csv", "step,ctc_loss\n7,2.5\n")
        daemon.wait_for_step("ctc/lightning_logs/version_0", 7)
        blind = daemon.status("ctc/lightning_logs/version_0").blind
    assert 'keys: {loss: "ctc_loss"}' in blind["non_finite"]
    assert not any("Train" in why or "Callback" in why for why in blind.values())


def test_only_a_long_logs_final_history_is_told(tmp_path, mail):
    """It dies at step 100, goes on for several portions, is resumed, and dies at step 300."""
    lines = history(15 * PORTION_ROWS, nan_at=100) + history(320, nan_at=300)[10:]
    with Stepped(tmp_path, notify={"mail": mail.url}) as daemon:
        append(tmp_path / "long/trainer_log.jsonl", lines, None).parent.rename(daemon.runs / "long")
        daemon.wait_for_step("long", 320)
        daemon.catch_up()
    assert [title.partition(" at step ")[0] for title in titles(mail)] == [
        "[critical] long: non_finite"
    ]
    assert 300 <= int(titles(mail)[0].rpartition(" ")[2]) <= 310
