"""Ranking, names and figures, for states that are slow to bring about."""

import ast
import json
import math

import pytest
from msgspec import structs

from tests.support.views import (
    ODD_NAMES,
    GivenFleet,
    broken,
    fetch,
    healthy,
    incident,
    run_page,
    serving,
)
from watcher.model import strict_json
from watcher.model.incident import Severity
from watcher.model.snapshot import Checkpoint
from watcher.model.text import printable, resume_argument
from watcher.model.verification import Flaw, Verification
from watcher.present.ranking import group_of, run_tone
from watcher.present.runs_json import runs_json
from watcher.present.statuses import with_distinct_names

NOW, DAY = 1e9, 86400


@pytest.mark.parametrize(
    ("state", "age", "fault", "shown"),
    [
        ("running", 0, {}, ("attention", "critical")),
        ("died", DAY, {}, ("attention", "critical")),
        ("finished", DAY, {"severity": Severity.WARNING}, ("attention", "warning")),
        ("finished", 30 * DAY, {}, ("rest", "idle")),
        ("abandoned", 30 * DAY, {}, ("rest", "idle")),
        ("running", 0, {"severity": Severity.INFO}, ("running", "good")),
        ("running", 0, {"acknowledged": True}, ("running", "idle")),
        ("running", 0, {"acknowledged": True, "dismissed": True}, ("running", "good")),
        ("stalled", 0, {"acknowledged": True}, ("rest", "idle")),
    ],
)
def test_only_recent_unseen_trouble_needs_attention(state, age, fault, shown):
    run = healthy("a", [incident(**fault)], state=state, alive_at=NOW - age).status
    assert (group_of(run, NOW), run_tone(run, NOW)) == shown


def test_runs_that_share_a_name_get_as_much_of_their_path_as_tells_them_apart():
    paths = ["/data/x/runs/a", "/data/y/runs/a", "/runs/a", "/a"]
    runs = [healthy("b").status, *(healthy("a", run=path).status for path in paths)]
    names = [run.name for run in with_distinct_names(runs)]
    assert names == ["b", "x/runs/a", "y/runs/a", "/runs/a", "/a"]


def test_the_fast_json_says_the_same_as_the_plain():
    runs = [each(name).status for name in ["a", *ODD_NAMES] for each in (healthy, broken)] * 9
    runs.append(healthy("r", reward=math.inf, recent_reward=[math.inf]).status)
    fast = "".join(runs_json(runs))
    assert fast.isascii()
    assert json.loads(fast) == json.loads(strict_json.dumps(runs))


@pytest.mark.parametrize("name", ["می\u200cشود", "👩\u200d🔬", "❤\ufe0f\u200d🔥"])
def test_joiners_stay_in_words_and_emoji(name):
    assert printable(name) == name
    assert ast.literal_eval(resume_argument(name).partition("=")[2]) == name


def test_what_could_disguise_a_name_is_still_spelled_out():
    assert printable("a\u200db\u202ec") == "a\\u200db\\u202ec"


def test_the_list_is_small_however_much_is_wrong():
    wordy = {"message": "word " * 200, "evidence": "line " * 200}
    faults = [incident(rule=f"rule_{n}", **wordy) for n in range(9)]
    figures = {"recent_loss": [n % 7 for n in range(48)]}
    runs = [
        healthy(f"{'sweep/' * 10}{n}", faults, blind={"stall": f"reason {n}"}, **figures)
        for n in range(2000)
    ]
    with serving(GivenFleet(runs)) as port:
        assert len(fetch(port, "/").body) < 200_000


def test_a_cause_and_a_bad_checkpoint_show_on_the_page():
    died = incident(rule="stall", cause="gpu_memory", evidence="CUDA out of <memory>")
    flawed = Verification(integrity="bad", flaw=Flaw.NON_FINITE, reason="its weights hold NaN")
    checkpoint = Checkpoint("/runs/a/checkpoint-200", 200, 0.0, verification=flawed)
    detail = structs.replace(healthy("a", [died]), checkpoints=[checkpoint])
    with serving(GivenFleet([detail])) as port:
        listed, page = (fetch(port, path).body.decode() for path in ("/", run_page("/runs/a")))
    assert "CUDA out of &lt;memory&gt;" in listed
    for said in ("stall, gpu memory", "CUDA out of", "200 · bad", "its weights hold NaN"):
        assert said in page
