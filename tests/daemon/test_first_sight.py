"""Logs that come into sight long after they were written page nobody."""

import math
import time

from tests.daemon.freeze_release import config
from tests.daemon.test_upgrade import thaw
from tests.support.daemon import Stepped
from tests.support.events import opening, scalars, trainer_row
from tests.support.run_folders import T0, put
from tests.support.runs import history

DAY = 86400
EVENTS = "events.out.tfevents.1700000000.node.7.0"
LOSSES = {10: 2.0, 20: 1.9, 30: 1.8, 40: math.nan, 50: math.nan}


def test_after_an_upgrade_only_the_event_files_of_live_runs_are_news(tmp_path, mail):
    frozen_at = thaw(tmp_path)
    now = frozen_at + 2 * DAY
    daemon = Stepped(tmp_path, **config(mail.url))
    daemon.clock.jump(now - time.time())
    dying = opening() + b"".join(scalars(step, {"loss": x}) for step, x in LOSSES.items())
    put(daemon.runs / "board-old" / EVENTS, dying, at=now - DAY - T0)
    put(daemon.runs / "board-live" / EVENTS, dying, at=now - T0)
    (hung,) = tmp_path.glob("*/hung")
    saved_at = max(state.stat().st_mtime for state in hung.glob("*/trainer_state.json"))
    unsaved = opening() + b"".join(map(trainer_row, history(900, nan_at=800)))
    put(hung / "runs/Dec25_11-58-00_node" / EVENTS, unsaved, at=saved_at + 0.1 - T0)
    with daemon:
        daemon.catch_up()
        assert [daemon.status(name).step for name in ("board-old", "hung")] == [50, 900]
    news = [title for title in daemon.alerts() if "board" in title or "hung" in title]
    assert news == ["[critical] board-live: non_finite at step 40"]


def test_naming_a_log_in_the_config_brings_no_old_news(tmp_path):
    lines = "".join(f'{{"step": {step}, "loss": {x}}}\n' for step, x in LOSSES.items())
    lines = lines.replace("nan", "NaN")
    with Stepped(tmp_path) as daemon:
        daemon.catch_up()
        put(daemon.runs / "old/rows.txt", lines)
        daemon.stop()
        put(daemon.runs / "new/rows.txt", lines, at=time.time() + DAY - T0)
    daemon.configure(watch=[{"path": "runs", "logs": ["rows.txt"]}])
    daemon.clock.advance(DAY)
    with daemon:
        daemon.wait_for_step("old", 50)
        daemon.wait_for(daemon.alerts)
        daemon.catch_up()
    assert daemon.alerts() == ["[critical] new: non_finite at step 40"]
