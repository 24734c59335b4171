"""A storm's timing on a clock that the test holds, then the same through real servers."""

import random
import re

import pytest

from tests.support.daemon import titles
from tests.support.outbox import alert, sweep
from tests.support.waiting import wait_for
from watcher.delivery import storms
from watcher.delivery.digest import digest
from watcher.delivery.layout import Room
from watcher.model.incident import Severity
from watcher.model.message import Kind, Score

SLACK, DISCORD = Room(title=250, body=7500), Room(title=0, body=2000)


def play(arrivals, room=SLACK):
    """(time, message) pairs in; (time, messages) for each notification out."""
    planner, waiting, sent = storms.Storms(), [], []
    coming = list(enumerate(sorted(arrivals, key=lambda each: each[0]), 1))
    now = 0.0
    while coming or waiting:
        while coming and coming[0][1][0] <= now:
            id_, (_, message) = coming.pop(0)
            waiting.append((id_, message))
        ids, batch = planner.plan(waiting, now)
        if ids:
            count = digest(batch, room).covered
            planner.note_sent(batch.messages[:count], ids[count:], now)
            waiting = [each for each in waiting if each[0] not in ids[:count]]
            sent.append((now, batch.messages[:count]))
        else:
            pause = planner.due_in(waiting, now)
            now = min([at for _, (at, _) in coming[:1]] + ([now + pause + 1e-6] if pause else []))
    return sent


def spread(messages, seconds, start=0.0):
    """Over at most 100 sweeps."""
    times = (start + seconds * (100 * i // len(messages)) / 100 for i in range(len(messages)))
    return list(zip(times, messages, strict=True))


def sent_at(sent, message):
    (at,) = [at for at, messages in sent if any(each is message for each in messages)]
    return at


@pytest.mark.parametrize("seconds", [0, 2, 60, 900, 3600])
@pytest.mark.parametrize("room", [SLACK, DISCORD], ids=["slack", "discord"])
def test_an_outage_of_500_and_its_recovery_are_ten_messages_each(seconds, room):
    rng, name = random.Random(0), "sweep/lr-3e-4-seed-{:03}"
    causes = ["", "hung", "lost a peer", "disk full"]
    stalls = [alert(name.format(i), "stall", cause=rng.choice(causes)) for i in range(500)]
    recoveries = sweep(500, "stall", name, kind=Kind.RESOLVED)
    sent = play(spread(stalls, seconds) + spread(recoveries, seconds, seconds / 2 + 10), room)
    for kind in (Kind.OPENED, Kind.RESOLVED):
        assert sum(messages[0].kind is kind for _, messages in sent) <= 10
    order = [(each.name, each.kind) for _, messages in sent for each in messages]
    place = {each: index for index, each in enumerate(order)}
    assert len(order) == len(place) == 1000
    assert all(place[each.name, Kind.OPENED] < place[each.name, Kind.RESOLVED] for each in stalls)
    assert sent_at(sent, stalls[-1]) <= seconds + storms.QUIET + 1


def test_the_first_three_go_at_once_and_in_full():
    arrivals = spread(sweep(100, "stall"), 100)
    assert play(arrivals)[:3] == [(at, [message]) for at, message in arrivals[:3]]


@pytest.mark.parametrize(
    "lone",
    [
        alert("other"),
        alert("run-0099"),  # its own stall is held
        alert("other", "stall"),  # critical among warnings
        alert("other", "stall", severity=Severity.WARNING, cause="out of GPU memory"),
        alert("other", "loss_spike", kind=Kind.RESOLVED),
    ],
)
def test_a_lone_alert_of_another_kind_is_not_held(lone):
    sent = play([*spread(sweep(200, "stall", severity=Severity.WARNING), 100), (60.2, lone)])
    assert (60.2, [lone]) in sent


def test_a_new_stall_does_not_wait_for_the_runs_held_recovery():
    recoveries, again = sweep(200, "stall", kind=Kind.RESOLVED), alert("run-0110", "stall")
    sent = play([*spread(recoveries, 100), (60.2, again)])
    assert [messages for at, messages in sent if at == 60.2] == [[recoveries[110]], [again]]


def test_faults_far_apart_and_one_run_that_flaps_are_never_held():
    kinds = [Kind.OPENED, Kind.RESOLVED] * 20
    flaps = [alert(rule="loss_spike", kind=kind) for kind in kinds]
    arrivals = spread(sweep(20), 20 * 400) + spread(flaps, 400, start=1)
    sent = play(arrivals)
    assert all(sent_at(sent, message) == at for at, message in arrivals)


def test_the_next_outage_starts_afresh():
    later = alert("later", "stall")
    assert (2000, [later]) in play([*spread(sweep(500, "stall"), 900), (2000, later)])


@pytest.fixture
def long_windows(post):
    post.retime(storm_windows=(3600.0,), storm_lull=3600.0)


def one_by_one(post, messages):
    for message in messages:
        post.put(message)
        post.wait_until_empty()


@pytest.mark.parametrize("server", ["slack", "mail"])
def test_a_digest_says_what_the_runs_share(post, request, server):
    server = request.getfixturevalue(server)
    post.deliver(server.url, *sweep(500, "stall", "llm/{:03}", cause="disk full"))
    (message,) = server.messages
    assert message.title.startswith("[critical] stall in 500 runs: llm/000, ")
    shared = ["Cause: disk full", "All under: /runs/llm", "Host: node-7"]
    assert "500 runs stopped together" in message.text
    assert set(shared) <= set(message.text.splitlines())
    assert len(set(re.findall(r"llm/\d+", message.text))) == 500


def test_held_messages_stay_stored_through_a_reload_and_a_lone_alert_passes(
    post, slack, long_windows
):
    stalls, old = sweep(600, "stall"), post.start(team=slack.url)
    one_by_one(post, stalls[:3])
    old.stop(60)
    new = post.start(team=slack.url)
    post.put(*stalls[3:], alert())
    wait_for(lambda: post.health().waiting == 597)
    assert titles(slack)[3:] == ["llama: non_finite"]
    new.flush()
    post.wait_until_empty()
    assert "600 runs stopped together" in slack.messages[4].text


def test_held_messages_go_when_their_window_ends(post, slack):
    post.retime(storm_windows=(0.2,))
    post.start(team=slack.url)
    one_by_one(post, sweep(4))
    assert slack.messages[3].at >= slack.messages[2].at + 0.2


@pytest.mark.parametrize(("higher", "best"), [(False, "trial-0"), (True, "trial-19")])
def test_a_sweeps_finishes_become_a_summary_with_the_best_trial(
    post, slack, long_windows, higher, best
):
    def finish(name, score, severity=Severity.INFO):
        return alert(name, "finished", kind=Kind.FINISHED, severity=severity, score=score)

    trials = [finish(f"trial-{i}", Score("eval_x", 1 + i / 10, higher)) for i in range(20)]
    senders = post.start(team=slack.url)
    one_by_one(post, trials[:3])  # the best may be among those already told
    post.put(*trials[3:], finish("nan", None, Severity.WARNING), finish("b", Score("loss", 0.1)))
    senders.flush()
    post.wait_until_empty()
    (summary,) = slack.messages[3:]
    assert summary.title == f"19 runs finished (1 with an open incident), best: {best}"
    assert f"Best: {best}, with eval_x {2.9 if higher else 1}" in summary.text
