"""Incidents from checkpoint times and probes cannot be rebuilt, so must outlast an upgrade."""

from itertools import accumulate

from tests.support.stepping import advance, observe
from watcher.engine.run import Run
from watcher.model.codec import pack, unpack
from watcher.model.rows import GIB, Memory
from watcher.model.snapshot import Checkpoint
from watcher.store import migrations


def save_every(run, *minutes):
    start = run.seen.progress_at or 1e6
    for at in list(accumulate((60 * each for each in minutes), initial=start))[1:]:
        step = run.seen.step + 100
        observe(run, at, step=step, progress_at=at, checkpoints=[Checkpoint("c", step, at)])


def use_memory(run, *gibibytes):
    for used in gibibytes:
        advance(run, 1e6, memory=(Memory("GPU 0 memory", used * GIB, 80 * GIB),))


def test_what_was_open_under_the_first_release_resolves_when_it_is_over():
    run = Run(path="/gpt", name="gpt")
    save_every(run, *[10] * 10, *[60] * 10)
    use_memory(run, *[79] * 10)
    assert [each.fault.rule for each in run.troubles] == ["throughput_drop", "memory_ceiling"]

    stored = unpack(run.packed_gauges, dict)
    usual = stored["saves"]["launch"]["usual"]
    usual["sample"] = [each[:2] for each in usual["sample"]]  # as that release had it
    for name, curve in run.gauges().curves.named.items():
        stored["curves"]["named"][name] = {
            "kind": curve.kind,
            "overview": curve.overview,
            "recent": curve.recent,
        }
    stored["memory"]["full"] = stored["memory"].pop("is_open")
    run.packed_gauges = migrations.gauges(pack(stored))
    save_every(run, *[60] * 30)
    assert len(run.troubles) == 2
    save_every(run, *[10] * 30)
    use_memory(run, *[40] * 100)
    assert run.troubles == []
