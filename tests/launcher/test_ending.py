from signal import SIGINT, SIGSEGV, SIGTERM, SIGUSR1

import pytest

from watcher.launcher.ending import Exit, is_asked_to_end

TRACEBACK = b"""Traceback (most recent call last):
  File "train.py", line 9, in <module>
    step()
RuntimeError: CUDA error: unspecified launch failure
"""


@pytest.mark.parametrize(
    ("status", "received", "crashed", "progressed_at", "asked_by"),
    [
        (1, [], True, 9990, None),
        (1, [(SIGUSR1, 9980)], True, 9990, None),  # it saved, trained on, and then crashed
        (-SIGSEGV, [(SIGTERM, 9980)], True, 9990, None),
        (1, [(SIGUSR1, 9000)], True, None, None),
        (1, [(SIGTERM, 9995)], True, 9990, SIGTERM),  # it tripped on its way out
        (1, [(SIGTERM, 9995)], True, None, SIGTERM),
        (3, [(SIGUSR1, 9980)], False, 9990, SIGUSR1),  # it finished the epoch, and left
        (3, [(SIGUSR1, 1000)], False, 9990, None),
        (1, [(SIGUSR1, 9980), (SIGINT, 9995)], True, 9990, SIGINT),
        (128 + SIGTERM, [], False, 9990, SIGTERM),
    ],
)
def test_which_signal_accounts_for_an_exit(status, received, crashed, progressed_at, asked_by):
    ended = Exit(status=status, at=10000, received=tuple(received))
    assert ended.asked_by(crashed=crashed, progressed_at=progressed_at) == asked_by


def test_a_request_to_save_is_over_once_the_job_trains_on():
    assert is_asked_to_end([(SIGUSR1, 100)], 90, 101)
    assert not is_asked_to_end([(SIGUSR1, 100)], 100.5, 101)
    assert is_asked_to_end([(SIGTERM, 100)], 100.5, 101)


def test_a_crash_shows_behind_a_status_of_zero_unless_training_went_on():
    assert Exit(status=0, at=0, tail=TRACEBACK).hidden_failure.cause == "gpu_error"
    steps = b"".join(b"step %d loss 1.0\n" % step for step in range(50))
    assert Exit(status=0, at=0, tail=TRACEBACK + steps).hidden_failure is None
