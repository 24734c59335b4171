"""The loss rules on whole families of generated curves."""

from itertools import product

import pytest

from tests.rules.curve_families import NOISE_KINDS, classifier, descent, logged, sawtooth
from tests.support.scenario import loss_rows
from watcher.model.incident import Severity
from watcher.rules.base import Context
from watcher.rules.loss import LossRise

EVERY = pytest.mark.parametrize("every", [1, 10, 500])


def faults(rows):
    """By the index of the row."""
    return {each.index: each.fault for each in LossRise().judge(rows, Context()) if each.fault}


def flat(count, seed, sigma=0.03):
    return descent(count, seed, sigma, start=1.2)


@EVERY
@pytest.mark.parametrize("factor", [3, 8, 30])
def test_a_lasting_rise_at_every_row(factor, every):
    for onset in range(1, 60):
        losses = flat(onset + 110, seed=onset)
        losses[onset:] = [factor * each for each in losses[onset:]]
        found = faults(loss_rows(losses, every))
        assert onset <= min(found) <= onset + (6 if factor > 3 or every > 1 else 50), onset
        last = found[max(found)]
        assert last.severity is Severity.CRITICAL, onset
        assert last.good_step <= onset * every, onset


@EVERY
def test_a_steady_climb_from_every_row(every):
    for onset in range(1, 60):
        losses = [x * 1.15 ** max(0, n - onset) for n, x in enumerate(flat(onset + 20, onset))]
        assert min(faults(loss_rows(losses, every))) > onset, onset


@EVERY
def test_a_large_spike_at_every_row_once_the_noise_is_known(every):
    for onset in range(10, 70):
        losses = descent(onset + 20, seed=onset)
        losses[onset] *= 4
        assert list(faults(loss_rows(losses, every))) == [onset], onset


@pytest.mark.parametrize("every", [10, 100, 500])
def test_a_small_lasting_rise_on_a_smooth_curve_is_a_warning(every):
    for onset in range(1, 40):
        losses = flat(onset + 60, onset, sigma=0.004)
        losses[onset:] = [1.25 * each for each in losses[onset:]]
        (fault,) = faults(loss_rows(losses, every)).values()
        assert (fault.rule, fault.severity) == ("loss_divergence", Severity.WARNING), onset


@EVERY
@pytest.mark.parametrize("kind", NOISE_KINDS)
def test_healthy_descents(kind, every):
    sigmas = (0.01, 0.03) if every == 500 else (0.01, 0.05, 0.15)
    runs = [descent(150, seed, sigma, kind) for sigma, seed in product(sigmas, range(15))]
    assert sum(bool(faults(loss_rows(losses, every))) for losses in runs) <= 0.05 * len(runs)


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_small_batch_classifiers_logged_at_every_step(classes):
    for batch, wrong_labels, seed in product((4, 8, 32), (0, 0.003, 0.02), range(3)):
        losses = classifier(300, seed, classes, batch, wrong_labels)
        assert not faults(logged(losses, 1)), (batch, wrong_labels, seed)


@pytest.mark.parametrize("seed", range(5))
def test_a_small_batch_classifier_that_falls_back_to_chance(seed):
    losses = classifier(400, seed, classes=3, batch=8, wrong_labels=0.02)
    assert 400 <= min(faults(logged(losses + losses[:10] * 10, 1))) < 470


@pytest.mark.parametrize("every", [1, 5, 10])
@pytest.mark.parametrize("rising", [True, False])
def test_the_sawtooth_of_length_grouping(rising, every):
    for height, period, seed in product((2.5, 4), (50, 25, 12), range(4)):
        losses = sawtooth(300, seed, height, period, rising)
        assert not faults(logged(losses, every)), (height, period, seed)


@pytest.mark.parametrize("every", [1, 10])
def test_a_blow_up_shows_through_a_sawtooth(every):
    losses = sawtooth(200, 0, height=3) + [12 * each for each in flat(100, 0)]
    assert 200 <= min(faults(logged(losses, every))) * every <= 240
