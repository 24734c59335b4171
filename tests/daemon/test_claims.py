"""A run that several watched paths reach belongs to one of them, and never to none."""

import pytest

from tests.support.daemon import Stepped
from tests.support.runs import save


def test_a_run_whose_link_has_gone_passes_to_the_path_that_holds_it(tmp_path):
    save(tmp_path / "scratch/gpt", 150)
    with Stepped(tmp_path) as daemon:
        (daemon.runs / "gpt").symlink_to(tmp_path / "scratch/gpt")
        daemon.wait_for_step("gpt", 150)
        daemon.stop()
        (daemon.runs / "gpt").unlink()
        daemon.configure(watch=["runs", "scratch"])
        daemon.start().catch_up()
        save(tmp_path / "scratch/gpt", 200, nan_at=175)
        daemon.catch_up()
    assert daemon.alerts() == ["[critical] gpt: non_finite at step 175"]


@pytest.mark.parametrize("below", ["pre", "x/pre"])
def test_a_run_is_not_left_to_two_stars_that_would_have_to_cross_a_link(tmp_path, below):
    save(tmp_path / "scratch" / below / "gpt", 150)
    with Stepped(tmp_path, watch=["runs", "runs/**/pre"]) as daemon:
        (daemon.runs / "scratch").symlink_to(tmp_path / "scratch")
        save(tmp_path / "scratch" / below / "gpt", 200, nan_at=175)
        daemon.wait_for(daemon.alerts)
    assert daemon.alerts() == [f"[critical] scratch/{below}/gpt: non_finite at step 175"]
