from signal import SIGALRM, SIGTERM, SIGUSR1

from watcher.launcher.signals import is_asked_to_end


def test_a_request_to_save_is_over_once_the_job_trains_on():
    assert is_asked_to_end([(SIGUSR1, 100)], 90, 101)
    assert not is_asked_to_end([(SIGUSR1, 100)], 100.5, 101)


def test_a_request_to_stop_holds_for_a_long_shutdown_and_no_longer():
    assert is_asked_to_end([(SIGTERM, 100)], 500, 600)
    assert not is_asked_to_end([(SIGTERM, 100)], 500, 6000)
    assert not is_asked_to_end([(SIGALRM, 100)], None, 101)
