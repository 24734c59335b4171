"""However files arrive, following them ends where one fresh read does."""

import json
import random

import pytest
from msgspec.structs import replace

from tests.support import events
from tests.support.run_folders import (
    Follower,
    Rewind,
    append,
    dump,
    event,
    factory_line,
    history,
    logged,
    put,
    read,
    save,
    state,
)
from watcher.model.snapshot import CALLBACK_LOG


def assert_as_fresh(follower):
    seen, fresh = follower.look(), read(follower.run)
    assert (follower.rows, follower.live_rows) == (fresh.rows, fresh.live_rows)
    news = {"rewind": Rewind.NOTHING, "new_run": False, "rows": [], "live_rows": []}
    news |= {"batch_sizes": [], "revision": None}
    assert replace(seen, **news) == replace(fresh, **news)


@pytest.mark.parametrize("encode", [dump, json.dumps, lambda document: "é\r\n" + dump(document)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_state_file_cut_at_any_byte_is_whole_or_not_yet(tmp_path, encode, encoding):
    rows = [row | {"note": "}]"} for row in history(30)]
    follower = Follower(tmp_path)
    path = put(tmp_path / "trainer_state.json", encode(state(rows[:1])).encode(encoding), at=0)
    first = follower.look().rows
    data = encode(state(rows, trials=[{"a": 1}])).encode(encoding)
    for cut in range(len(data) + 1):
        put(path, data[:cut], at=1)
        seen = follower.look()
        assert seen.rewind is Rewind.NOTHING
        assert follower.rows == first if seen.problem else len(follower.rows) == 3
    assert_as_fresh(follower)


@pytest.mark.parametrize("name", [CALLBACK_LOG, "trainer_log.jsonl"])
def test_a_log_cut_at_any_byte(tmp_path, name):
    rows = history(30) + history(30, first=20, offset=1)
    lines = list(map(factory_line, rows))
    if name == CALLBACK_LOG:
        lines = [event("start", 0, 0), *map(logged, rows[:3]), event("start", 10, 400, "b")]
        lines += [logged(rows[3], 500, "b")]
    data = "".join(json.dumps(line) + "\r\n" for line in lines).encode()
    follower = Follower(tmp_path)
    for cut in range(len(data) + 1):
        put(tmp_path / name, data[:cut], at=cut)
        assert_as_fresh(follower)
    assert follower.history[1].loss == rows[3]["loss"]


def train(run, dice, with_callback):
    """Trains, saves, dies and resumes at random. Yields the true history after each write."""
    log = run / (CALLBACK_LOG if with_callback else "trainer_log.jsonl")
    now, saved = 0, {0: []}
    for launch in "abcd":
        step = resumed = dice.choice(sorted(saved))
        saved = {at: rows for at, rows in saved.items() if at <= step}
        rows, offset = list(saved[step]), dice.random()
        began = now = now + 1000
        if with_callback:
            append(log, [event("start", step, now, launch)], now)
            yield rows
        for step in range(resumed + 10, min(300, resumed + dice.randrange(20, 150)) + 1, 10):
            new = history(step, first=step, offset=offset)
            new += [{"eval_loss": offset, "step": step}] * (step % 20 == 0)
            for row in new:
                now += 50
                rows.append(row)
                line = logged(row, now, launch) if with_callback else factory_line(row, now - began)
                append(log, [line], now)
                yield rows
            if step % 40 == 0:
                save(run, rows, at=now + 1)
                saved[step] = list(rows)
                yield rows
            if with_callback:
                now += 35
                append(log, [event("alive", step + 5, now, launch, phase="train")], now)


@pytest.mark.parametrize("with_callback", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_any_series_of_resumes_gives_the_true_history(tmp_path, seed, with_callback):
    dice, follower = random.Random(seed), Follower(tmp_path)
    for rows in train(tmp_path, dice, with_callback):
        if dice.random() < 0.4:
            assert_as_fresh(follower)
            assert [
                (row.step, row.loss, row.values.get("eval_loss"))
                for row in follower.history
                if row.values
            ] == [(row["step"], row.get("loss"), row.get("eval_loss")) for row in rows]


@pytest.mark.parametrize("seed", range(40))
def test_any_interleaving_of_sidecar_and_checkpoints(tmp_path, seed):
    dice, follower = random.Random(seed), Follower(tmp_path)
    rows = history(100) + [{"eval_loss": 1.0, "step": step} for step in (40, 80)]
    rows.sort(key=lambda row: row["step"])
    lines, checkpoints = list(rows), [25, 40, 80]
    turns = [lines] * len(lines) + [checkpoints] * len(checkpoints)
    dice.shuffle(turns)
    for now, turn in enumerate(turns):
        if turn is lines:
            append(tmp_path / "trainer_log.jsonl", [factory_line(lines.pop(0))], now)
        else:
            step = checkpoints.pop(0)
            save(tmp_path, [row for row in rows if row["step"] <= step], at=now, step=step)
        if dice.random() < 0.7:
            follower.look()
    assert_as_fresh(follower)
    assert [row.seconds for row in follower.history] == [row["step"] * 10 for row in rows]


def train_with_several_logs(run, dice, kinds):
    """Like `train`, with every row written to each log in a random order."""
    now, saved = 0, {0: []}
    for launch in "abc":
        resumed = dice.choice(sorted(saved))
        saved = {at: rows for at, rows in saved.items() if at <= resumed}
        rows, offset = list(saved[resumed]), dice.random()
        began = now = now + 1000
        if "callback" in kinds:
            append(run / CALLBACK_LOG, [event("start", resumed, now, launch)], now)
        events.write(run, events.arguments(now), now, began)
        for step in range(resumed + 10, resumed + dice.randrange(20, 100), 10):
            new = history(step, first=step, offset=offset)
            for row in new + [{"eval_loss": offset, "step": step}] * (step % 20 == 0):
                now += 20
                rows.append(row)
                for kind in dice.sample(kinds, len(kinds)):
                    yield None
                    if kind == "callback":
                        append(run / CALLBACK_LOG, [logged(row, now, launch)], now)
                    elif kind == "sidecar":
                        append(run / "trainer_log.jsonl", [factory_line(row, now - began)], now)
                    else:
                        events.write(run, events.trainer_row(row, now), now, began)
                yield rows
            if step % 40 == 0:
                save(run, rows, at=now + 1)
                saved[step] = list(rows)
                yield rows


@pytest.mark.parametrize("others", [[], ["callback"], ["sidecar"], ["callback", "sidecar"]])
@pytest.mark.parametrize("seed", range(12))
def test_events_beside_any_other_logs_give_each_figure_once(tmp_path, seed, others):
    dice, follower = random.Random(seed), Follower(tmp_path)
    for rows in train_with_several_logs(tmp_path, dice, ["events", *others]):
        if dice.random() < 0.4:
            follower.look()
            for name in ("loss", "eval_loss") if rows else ():
                given = [(r.step, r.values[name]) for r in follower.history if name in r.values]
                assert given == [(r["step"], pytest.approx(r[name])) for r in rows if name in r]
