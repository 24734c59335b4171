"""Event files, CSV and JSON Lines, cut and damaged at random."""

import json
import random

import pytest

from tests.support import events
from tests.support.run_folders import Follower, put, read

STEPS = range(1, 31)
EVENTS, CSV, LINES = "events.out.tfevents.1.node", "metrics.csv", "logging.jsonl"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "lightning_logs/version_0"


def loss(step):
    return 40 - step * 1.25  # exact in 32 bits


def parts(name):
    """A head, and then the bytes of each step."""
    if name == EVENTS:
        pictures = {step: events.image(step, 50) * (step % 7 == 0) for step in STEPS}
        rows = [events.scalars(s, {"loss": loss(s), "lr": 0.5}) + pictures[s] for s in STEPS]
        return [events.opening(), *rows]
    if name == CSV:
        return [b"step,lr,loss\r\n", *(f"{s},0.5,{loss(s)}\r\n".encode() for s in STEPS)]
    return [b"", *(json.dumps({"step": s, "loss": loss(s)}).encode() + b"\n" for s in STEPS)]


def curve(rows):
    return [(row.step, row.loss) for row in rows if row.loss is not None]


def damaged(data, dice):
    at, length = dice.randrange(len(data)), dice.choice([1, 1, 4, 30])
    noise = dice.choice([dice.randbytes(length), bytes(length), b"\xff" * length, b""])
    return data[:at] + noise + data[at + dice.choice([0, length]) :]


@pytest.mark.parametrize("name", [EVENTS, CSV, LINES])
@pytest.mark.parametrize("seed", range(5))
def test_however_a_log_is_cut_every_loss_comes_once_and_whole(run, name, seed):
    dice, data, follower = random.Random(seed), b"".join(parts(name)), Follower(run)
    truth = [(step, loss(step)) for step in STEPS]
    for cut in [*sorted(dice.sample(range(len(data)), 60)), len(data)]:
        put(run / name, data[:cut], at=cut)
        seen = follower.look()
        given = curve(follower.history)
        assert given == truth[: len(given)] == curve(read(run).live_rows)
        assert not any("damaged" in note for note in seen.notes)
    assert given == truth


@pytest.mark.parametrize("seed", range(100))
def test_a_damaged_record_costs_its_own_step_and_invents_nothing(run, seed):
    dice, pieces = random.Random(seed), parts(EVENTS)
    hit = dice.sample(STEPS[:-3], 3)
    for step in hit:
        pieces[step] = damaged(pieces[step], dice)
    seen = read(put(run / EVENTS, b"".join(pieces)).parent)
    given, truth = set(curve(seen.live_rows)), {(step, loss(step)) for step in STEPS}
    assert {point for point in truth if point[0] not in hit} <= given <= truth
    assert seen.problem is None
    assert given == truth or "damaged record" in seen.notes[0]


@pytest.mark.parametrize("name", [CSV, LINES])
@pytest.mark.parametrize("seed", range(50))
def test_after_damaged_text_the_later_lines_still_count(run, name, seed):
    """Text has no checksum, so a changed digit cannot be told from a true one."""
    dice, pieces = random.Random(seed), parts(name)
    step = dice.choice(STEPS[:-5])
    pieces[step] = damaged(pieces[step], dice)
    seen = read(put(run / name, b"".join(pieces)).parent)
    assert seen.problem or curve(seen.live_rows)[-3:] == [(s, loss(s)) for s in STEPS[-3:]]


@pytest.mark.parametrize("name", [EVENTS, CSV, LINES])
@pytest.mark.parametrize("seed", range(30))
def test_any_rubbish_gives_an_observation_that_can_be_stored(run, name, seed):
    dice, follower = random.Random(seed), Follower(run)
    extremes = [0, -1, 1, 2**63, 1e308, -1e308, 1e-320, float("nan"), float("inf"), "", "1/0", None]
    keys = ["step", "loss", "epoch", "total_steps", "time", "val_loss", "memory/max_reserved(%)"]
    keys += ["memory/max_reserved(GiB)", "step_time", "elapsed_time", "iteration", "\x00"]
    put(run / name, ",".join(keys[:-1]) + "\n" if name == CSV else b"", at=0)
    for at in range(12):
        entry = {key: dice.choice(extremes) for key in keys if dice.random() < 0.6}
        if name == EVENTS:
            figures = {key: dice.choice([0, 1, -1, 3e38, float("nan")]) for key in entry}
            when = dice.choice([at, 1e300, float("nan")])
            data = events.scalars(dice.choice([0, 5, 2**62, 2**64 - 1]), figures, when)
            data += events.record(dice.randbytes(dice.randrange(20)))
        elif name == CSV:
            data = ",".join(str(entry.get(key, "")) for key in keys[:-1]) + "\n"
        else:
            data = json.dumps(entry) + "\n"
        put(run / name, data, at=at, mode="ab")
        assert 0 <= follower.look().step <= 2**62
