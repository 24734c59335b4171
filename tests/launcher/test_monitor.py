from tests.support.outbox import alert
from watcher.launcher.monitor import Monitor
from watcher.launcher.options import Options
from watcher.launcher.screen import Topic
from watcher.model.message import Kind
from watcher.model.secret import Secret
from watcher.settings import Destination, Settings


def test_a_recovery_that_a_restart_hides_from_people_still_resolves_the_page(tmp_path):
    destinations = (
        Destination(name="pager", url=Secret("opsgenie://apikey")),
        Destination(name="team", url=Secret("json://127.0.0.1:9")),
    )
    settings = Settings(watch=(), state_dir=str(tmp_path), destinations=destinations)
    monitor = Monitor(
        Options(command=["true"], settings=settings, restarts=1), str(tmp_path), print
    )
    try:
        recovery = alert(kind=Kind.RESOLVED)
        monitor.mute(recovery.run, Topic.SETBACK)
        assert monitor.screen(["pager", "team"], recovery) == ["pager"]
        assert monitor.screen(["pager", "team"], alert()) == []
    finally:
        monitor.stop(lambda: False)
