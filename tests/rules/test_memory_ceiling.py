import math
import random
from itertools import accumulate, product

import msgspec
import pytest

from tests.support.scenario import incidents, judge, noisy
from watcher.engine.gauges import Gauges
from watcher.engine.ledger import Ledger
from watcher.model.codec import pack, unpack
from watcher.model.rows import GIB, Memory, Row
from watcher.rules.base import Context
from watcher.rules.catalog import Rules
from watcher.rules.memory_ceiling import MemorySettings
from watcher.store.migrations import gauges


def gpu(gibs, capacity=80):
    """A row every ten steps."""
    return [
        Row(10 * n, {}, memory=(Memory("GPU memory", used * GIB, capacity and capacity * GIB),))
        for n, used in enumerate(gibs, 1)
    ]


def probed(gibs, step=lambda seconds: 0):
    """A reading of 100 GiB of host RAM every ten seconds."""
    pools = [(Memory("host RAM", used * GIB, 100.0 * GIB, accelerator=False),) for used in gibs]
    return [Row(step(10 * n), {}, seconds=1.8e9 + 10 * n, memory=p) for n, p in enumerate(pools)]


def rules(**settings):
    return Rules(memory_ceiling=MemorySettings(**settings))


def spans(rows, max_steps=None, **settings):
    found = incidents(rows, max_steps=max_steps, rules=rules(**settings))
    return [(step, end) for name, _, step, end in found if name == "memory_ceiling"]


def line(start, end, count, noise=0.0):
    rng = random.Random(0)
    return [start + (end - start) * n / count + rng.gauss(0, noise) for n in range(count)]


def test_nearly_full_is_a_warning_that_resolves():
    (incident,) = judge(gpu([60, 78, 79] + [60] * 5)).row_incidents.incidents
    assert (incident.step, incident.end_step) == (20, 80)
    fault = incident.fault
    assert fault.message == "GPU memory is at 78.0 GiB, 97.5% of its 80.0 GiB capacity."
    assert (fault.value, fault.normal, fault.good_step) == (78, 80, None)
    assert (incident.traced, incident.trace[1]) == ("GPU memory (GiB)", (20, 78))


def test_hovering_at_the_threshold_is_one_incident():
    assert spans(gpu([77, *[75] * 20] * 5)) == [(10, None)]


def test_a_peak_at_every_evaluation_is_not_announced_a_third_time():
    assert len(spans(gpu([78, *[50] * 20] * 10))) == 2


def test_many_pools_are_one_incident_until_all_are_fine():
    first, second = [79] * 2 + [9] * 10, [9] + [79] * 4 + [9] * 7
    rows = [
        Row(n, {}, memory=(Memory("GPU 0", a, 80.0), Memory("GPU 1", b, 80.0)))
        for n, (a, b) in enumerate(zip(first, second, strict=True), 1)
    ]
    assert spans(rows) == [(1, 10)]


def test_the_lower_of_limit_and_capacity_applies_to_accelerators_only():
    assert spans(gpu([39], capacity=None), limit=40 * GIB)
    assert spans(gpu([39]), limit=40 * GIB)
    assert spans(gpu([79]), limit=200 * GIB)
    assert not spans(probed([39]), limit=40 * GIB)


def test_threshold_and_off():
    assert spans(gpu([73]), threshold=0.9)
    assert not spans(gpu([73]))
    assert not spans(gpu([80]), enabled=False)


def test_blind_says_what_to_set():
    def reason(rows, **settings):
        return judge(rows).blind(Context(rules=rules(**settings))).get("memory_ceiling")

    assert "WatcherCallback" in reason([Row(1, {})])
    assert "limit: 80GiB" in reason(gpu([5], capacity=None))
    assert reason(gpu([5], capacity=None), limit=GIB) is None
    assert reason(gpu([5])) is None
    assert reason([Row(1, {})], enabled=False) is None


@pytest.mark.parametrize("noise", [0, 0.3, 1.5])
def test_a_leak_is_reported_well_before_it_fills_the_pool(noise):
    (incident,) = judge(gpu(line(30, 66, 700, noise)), max_steps=20_000).row_incidents.incidents
    assert incident.step < 6000
    assert "grown steadily" in incident.fault.message


def test_a_leak_says_when_and_turns_critical_at_the_threshold():
    rows = gpu(line(30, 80, 500))
    (early,) = judge(rows[:300], max_steps=9000).row_incidents.incidents
    assert early.fault.message.endswith("reaches 80.0 GiB near step 5010 of 9000.")
    assert incidents(rows, max_steps=9000) == [("memory_ceiling", "critical", early.step, None)]


def test_a_leak_in_chunks_that_starts_late():
    assert spans(gpu([30] * 3000 + [30 + 2 * (n // 25) for n in range(500)]), 90_000)


def test_a_leak_that_stops_resolves():
    ((step, end),) = spans(gpu(line(30, 60, 300) + [60] * 300), 9000)
    assert step < 3000 < end


@pytest.mark.parametrize(
    "gibs",
    [
        pytest.param(line(10, 70, 30) + [70] * 970, id="warm-up"),
        pytest.param([72 - 50 * math.exp(-n / 150) for n in range(1000)], id="levelling off"),
        pytest.param(list(accumulate(noisy(55, 1000, 0.1), max)), id="a running peak"),
        pytest.param(line(40, 41, 500) + line(70, 71, 500), id="one jump"),
        pytest.param(noisy(60, 1000, 0.05), id="noise"),
        pytest.param(line(30, 70, 1000), id="the run ends first"),
    ],
)
def test_not_a_leak(gibs):
    assert spans(gpu(gibs), max_steps=10_000) == []


def test_probe_readings_take_the_time_left_from_hourly_checkpoints():
    rows = probed(line(20, 60, 3600, 0.2), step=lambda seconds: seconds // 3600 * 500)
    assert spans(rows, max_steps=6000) == []  # ends after 12 hours, and would fill after 20
    assert len(spans(rows, max_steps=20_000)) == 1


def test_a_host_with_no_run_is_warned_some_hours_ahead():
    (incident,) = judge(probed(line(20, 70, 1000, 0.2))).row_incidents.incidents
    assert "reaches 100.0 GiB in about 2h 5" in incident.fault.message
    assert spans(probed(line(20, 70, 60) + [70] * 500)) == []  # ten minutes of loading


def test_odd_numbers_raise_nothing():
    odd = [math.nan, math.inf, -math.inf, 0.0, -5.0, 5e-324, 1e308]
    for used, other in product(odd, odd):
        rows = [Row(n, {}, seconds=other, memory=(Memory("GPU", used, other),)) for n in range(40)]
        assert len(spans(rows, 100)) <= 1


@pytest.mark.parametrize("size", [1, 7, 50])
def test_batches_do_not_matter(size):
    rows = gpu(line(30, 79, 150, 0.2) + [30] * 100)
    cut = judge(*[rows[at : at + size] for at in range(0, len(rows), size)], max_steps=3000)
    whole = judge(rows, max_steps=3000)
    assert whole.row_incidents.incidents
    assert cut.rules.MemoryCeiling == whole.rules.MemoryCeiling
    assert cut.row_incidents == whole.row_incidents


def test_state_is_bounded():
    rule = judge(gpu(noisy(50, 40_000))).rules.MemoryCeiling
    assert len(msgspec.msgpack.encode(rule)) < 6000


def from_the_driver(gibs):
    rows = probed(gibs)
    for row, used in zip(rows, gibs, strict=True):
        row.memory = (Memory("GPU 0 memory", used * GIB, 80.0 * GIB, with_cache=True),)
    return rows


def test_a_cache_that_fills_the_gpu_and_holds_steady_is_quiet():
    assert spans(from_the_driver([10, 40, 70, 76, *noisy(77.5, 1000, 0.003)])) == []


def test_a_leak_shows_through_the_cache_and_turns_critical():
    found = incidents(from_the_driver(line(40, 79, 2000)))
    assert [each[:2] for each in found] == [("memory_ceiling", "critical")]


@pytest.mark.parametrize(("logged", "count"), [(True, 0), (False, 1)])
def test_the_runs_own_figure_is_preferred_to_the_drivers(logged, count):
    own = judge(gpu([50] * 5, capacity=80 if logged else None))
    measured, ledger = Gauges(gpu_is_logged=own.judges_gpu_memory(Context())), Ledger()
    for row in from_the_driver(line(40, 79, 2000)):
        measured.observe_memory(row, Context(), ledger, row.seconds)
    assert len(ledger.entries) == count


def test_a_probed_pool_that_an_earlier_release_stored_as_full_resolves():
    pool = {"accelerator": False, "has_capacity": True, "full": True, "calm": 1, "calm_needed": 9}
    stored = {"memory": {"pools": {"host RAM": pool}, "is_open": True}}
    rule = unpack(gauges(pack(stored)), Gauges).memory
    verdicts = rule.judge(probed([50] * 10), Context())
    assert [(each.index, each.fault) for each in verdicts] == [(7, None)]
