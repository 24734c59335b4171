"""The loop as the launcher uses it: turned by its owner, and given folders one by one."""

from tests.support.clocks import MovableClock
from tests.support.runs import save
from tests.support.waiting import wait_for
from watcher.daemon.loop import Loop
from watcher.settings import Settings, Watch


def look(loop):
    loop.look_now()
    wait_for(lambda: loop.turn() or not loop.is_looking, pause=0)


def empty_loop(folder, **options):
    settings = Settings(watch=(), state_dir=str(folder / "state"), scan_interval=3600)
    return Loop(settings, **options)


def test_folders_are_added_and_looked_at_with_no_reload_scan_or_event(tmp_path, no_events):
    shown = []
    with empty_loop(tmp_path, show=shown.append) as loop:
        for name in "aab":
            loop.add_watch(Watch(path=str(tmp_path / name)))
            save(tmp_path / name / "gpt", 150)
            look(loop)
            assert loop.run_at(str(tmp_path / name / "gpt")).seen.step == 150
        assert len(loop.dispatcher.settings.watch) == 2
        save(tmp_path / "a/gpt", 200, nan_at=175)
        look(loop)
    assert [each.title for each in shown] == ["[critical] gpt: non_finite at step 175"]


def test_only_the_clock_that_was_passed_in_makes_a_stall(tmp_path):
    clock, shown = MovableClock(), []
    save(tmp_path / "runs/gpt", 150)
    with empty_loop(tmp_path, clock=clock, show=shown.append) as loop:
        loop.add_watch(Watch(path=str(tmp_path / "runs")))
        look(loop)
        assert not shown
        clock.advance(86400)
        look(loop)
    assert [each.rule for each in shown] == ["stall"]
