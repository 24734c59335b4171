import pytest

from watcher.config.watch_paths import watch_for
from watcher.settings import Watch


@pytest.mark.parametrize(
    ("run", "watched"),
    [
        ("/d/pre/gpt", "/d/**/pre"),
        ("/d/a/pre/gpt", "/d/**/pre"),
        ("/d/a/b/pre", "/d/**/pre"),
        ("/d/a/gpt", "/d/a"),
        ("/d/own/pre/gpt", "/d/own/pre"),
        ("/d/b/gpt", "/d"),
        ("/e/pre/gpt", None),
    ],
)
def test_two_stars_stand_for_any_number_of_folders_as_they_do_in_a_scan(run, watched):
    watches = [Watch(path=path) for path in ("/d", "/d/a", "/d/**/pre", "/d/own/pre")]
    assert watch_for(run, watches) == (watched and Watch(path=watched))


@pytest.mark.parametrize(
    ("run", "loser", "winner"),
    [
        ("/d/gpt", "/d", "/d/**"),
        ("/d/pre/gpt", "/d/**/pre", "/d/pre"),
        ("/d/team/x/pre/gpt", "/d/**/pre", "/d/team/x"),
        ("/d/.cache/x/pre/gpt", "/d/**/pre", "/d/.cache"),
    ],
)
def test_two_stars_count_as_one_folder_at_most(run, loser, winner):
    for paths in ((loser, winner), (winner, loser)):
        assert watch_for(run, [Watch(path=path) for path in paths]).path == winner
