import random
from statistics import mean

import pytest

from watcher.model.codec import pack
from watcher.rules.series import Margin, Series, last_digit, noise_of


def series(values, **settings):
    made = Series(**settings)
    for step, value in enumerate(values, 1):
        made.add(step, value)
    return made


def gauss(count, sigma=1.0, seed=0):
    rng = random.Random(seed)
    return [rng.gauss(0, sigma) for _ in range(count)]


@pytest.mark.parametrize("count", [12, 64])
def test_noise_is_a_sigma(count):
    assert mean(noise_of(gauss(count, 3, seed)) for seed in range(200)) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("values", [[9, 5, 3, 2, 1.5], [1, 1, 1, 4, 4, 4], [3, 2, 1, 2, 3, 4]])
def test_a_trend_a_step_or_one_turn_is_no_noise(values):
    assert noise_of(values) == 0


def test_an_outlier_hardly_adds_to_the_noise():
    values = gauss(64)
    assert noise_of([*values[:30], 1000, *values[30:]]) < 1.3 * noise_of(values)


@pytest.mark.parametrize("unit", [0.001, 1, 1000])
@pytest.mark.parametrize("sign", [1, -1])
def test_verdicts_are_in_units_of_the_noise(sign, unit):
    def shifted(by):
        values = [sign * unit * (each + by * (n >= 40)) for n, each in enumerate(gauss(60))]
        return series(values, sign=sign, span=8)

    assert [shifted(by).has_worsened(12, 0, 5) for by in (-5, 0, 5)] == [False, False, True]
    assert [shifted(by).has_improved(Margin(0, 4)) for by in (-5, 0, 5)] == [True, False, False]


def test_a_long_series_keeps_its_start_and_best_in_bounded_memory():
    long = series([abs(n - 5000) for n in range(20_000)])
    assert (long.best, long.best_step) == (0, 5001)
    assert 3500 < long.start < 4500
    assert len(pack(long)) < 2000


def test_repeats_and_rounding():
    assert series([1.0, 2.0, 2.0, 2.0]).repeats() == 3
    assert [last_digit(each) for each in (2.3, 1.0234375, 0.123456789)] == [0.1, 2**-7, 0]
