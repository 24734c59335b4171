"""A run that several watched paths reach belongs to one of them, and never to none."""

from tests.support.daemon import Daemon
from tests.support.runs import save


def test_a_run_whose_link_has_gone_passes_to_the_path_that_holds_it(tmp_path):
    save(tmp_path / "scratch/gpt", 150)
    with Daemon(tmp_path) as daemon:
        (daemon.runs / "gpt").symlink_to(tmp_path / "scratch/gpt")
        daemon.wait_for_step("gpt", 150)
        daemon.stop()
        (daemon.runs / "gpt").unlink()
        daemon.configure(watch=["runs", "scratch"])
        daemon.start().catch_up()
        save(tmp_path / "scratch/gpt", 200, nan_at=175)
        daemon.catch_up(tmp_path / "scratch")
    assert daemon.alerts() == ["[critical] gpt: non_finite at step 175"]
