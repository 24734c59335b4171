"""Scores the rules on the public runs in ../shared.

A third of the runs is held back by repository, so that work on the rules can be checked on runs
that it has not seen. Only `--part held-back` and `--part all` show them.
"""

import argparse
import hashlib
import importlib.util
import json
import math
import random
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

from watcher.frameworks.steps import Trail
from watcher.frameworks.translator import Translator
from watcher.history.history import History
from watcher.rules.base import Context

SHARED = Path(__file__).parents[2] / "shared"
CORPORA = [SHARED / "corpus", SHARED / "corpus-b"]
PLANTED = ("spike", "jump", "drift", "dead", "overfit")

MOST_MISSED, MOST_FALSE_ALARMS, LEAST_BY_HALF, LEAST_PLANTED_SHARE = 0, 0, 9, 0.98
MOST_FAILED_CASES = {"cases": 0, "cases-b": 1}
# The same runs, logged another way: the most catches lost, and the most healthy runs alarmed.
REWRITES = {"steps-x10": (2, 0), "no-max-steps": (2, 0), "late-start": (math.inf, 3)}


def load_scorer():
    spec = importlib.util.spec_from_file_location("score", SHARED / "bench/score.py")
    scorer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scorer)
    scorer.FAMILY.update(scorer.LEARNING)
    return scorer


def is_held_back(repo):
    return int(hashlib.sha256(repo.encode()).hexdigest(), 16) % 3 == 0


def read_part(scorer, part):
    runs = {}
    for corpus in CORPORA:
        sources = map(json.loads, (corpus / "sources.jsonl").read_text().splitlines())
        held_back = {source["id"] for source in sources if is_held_back(source["repo"])}
        for name, state in scorer.read_runs(corpus).items():
            if part == "all" or (name in held_back) == (part == "held-back"):
                runs[name] = state
    return runs


def incidents_of(state):
    """What `watcher check` finds, without the cost of its files and its process."""
    history = History()
    rows = Translator(Trail()).rows(state["log_history"])
    history.feed(rows, Context(max_steps=state.get("max_steps")))
    assert not history.failures, history.failures
    return [
        {"rule": each.fault.rule, "step": each.step, "end_step": each.end_step}
        for each in history.row_incidents.incidents
        if each.fault.severity.value != "info"
    ]


def mistakes(scorer, runs, labels):
    found = defaultdict(list)
    for name, state in runs.items():
        found[name] = [each for each in incidents_of(state) if each["rule"] in scorer.FAMILY]
    return *scorer.judge(runs, labels, found), found


def score_real(scorer, runs, labels):
    missed, false, found = mistakes(scorer, runs, labels)
    required = [(run, each) for run in runs for each in labels.get(run, [])]
    required = [(run, each) for run, each in required if each["need"] == "must"]
    idle = {run for run, each in required if each["family"] == "learning"}
    by_half = sum(
        any(
            each["rule"] == "not_learning" and each["step"] <= runs[run]["max_steps"] / 2
            for each in found[run]
        )
        for run in idle
    )
    for line in missed:
        print("missed:", line)
    for line in false:
        print("false alarm:", line)
    print(
        f"{len(runs)} runs: {len(required) - len(missed)} of {len(required)} faults caught, "
        f"{len(false)} false alarms, {sum(map(len, found.values()))} incidents; "
        f"{by_half} of {len(idle)} runs that do not learn reported by half of max_steps"
    )


def score_planted(scorer, healthy, seed):
    """Prints the score at one seed, and says whether it meets the target."""
    planted, missed = Counter(), []
    for name, state in healthy.items():
        for kind in PLANTED:
            broken = state | {"log_history": [dict(row) for row in state["log_history"]]}
            if label := scorer.plant(broken, kind, random.Random(f"{seed} {name} {kind}")):
                planted[kind] += 1
                label |= {"need": "must", "why": kind}
                missed += mistakes(scorer, {name: broken}, {name: [label]})[0]
    total = planted.total()
    share = 1 - len(missed) / total
    print(f"seed {seed}: {total - len(missed)} of {total} planted faults caught, {share:.1%}")
    for line in missed:
        print("  missed:", line)
    return share >= LEAST_PLANTED_SHARE


def run_script(name, *arguments):
    """The last line that a shared script prints, with the real `watcher check` under it."""
    command = [sys.executable, SHARED / "bench" / name, "--watcher", f"{sys.executable} -m watcher"]
    done = subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="", flush=True)
    if not done.stdout:
        sys.exit(f"{name} gave no result")
    return done.stdout.splitlines()[-1]


def score_rewritten(scorer, runs, labels, how):
    """Return the faults missed and the healthy runs alarmed, as `score.py --rewrite` counts."""
    found = {}
    for name, state in runs.items():
        incidents = incidents_of(scorer.rewritten(state, how))
        if how == "steps-x10":
            incidents = [
                each | {key: (each[key] or 0) // 10 for key in ("step", "end_step")}
                for each in incidents
            ]
        found[name] = [each for each in incidents if each["rule"] in scorer.FAMILY]
    missed, _ = scorer.judge(runs, labels, found)
    return len(missed), sum(bool(found[name]) for name in runs if name not in labels)


def meets_targets(scorer, runs, labels):
    score = json.loads(run_script("score.py", "--all", "-v"))
    missed = score["faults"] - score["caught"]
    planted, by_half = score["planted_caught"] / score["planted"], score["not_learning_by_half"]
    table = [
        ("real faults missed", missed, "<=", MOST_MISSED),
        ("false alarms", score["false_alarms"], "<=", MOST_FALSE_ALARMS),
        ("share of planted faults caught", planted, ">=", LEAST_PLANTED_SHARE),
        ("runs that do not learn, reported by half", by_half, ">=", LEAST_BY_HALF),
    ]
    for folder, most in MOST_FAILED_CASES.items():
        passed, _, total, _ = run_script("cases.py", "--cases", SHARED / folder).split()
        table.append((f"{folder}, failed", int(total) - int(passed), "<=", most))
    for how, (most_lost, most_alarmed) in REWRITES.items():
        now_missed, alarmed = score_rewritten(scorer, runs, labels, how)
        if most_lost < math.inf:
            table.append((f"{how}, catches lost", now_missed - missed, "<=", most_lost))
        table.append((f"{how}, healthy runs alarmed", alarmed, "<=", most_alarmed))
    met = [got >= target if sign == ">=" else got <= target for _, got, sign, target in table]
    for (name, got, sign, target), is_met in zip(table, met, strict=True):
        print(f"{name}: {got:.3g} (target {sign} {target}){'' if is_met else ' MISSED'}")
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part", choices=("development", "held-back", "all"), default="development"
    )
    parser.add_argument("--seeds", type=int, default=0, help="plant faults at this many seeds")
    parser.add_argument(
        "--ci", action="store_true", help="run the shared scripts, and fail if a target is missed"
    )
    options = parser.parse_args()
    scorer = load_scorer()
    runs = read_part(scorer, "all" if options.ci else options.part)
    labels = scorer.read_labels(CORPORA)
    healthy = {name: state for name, state in runs.items() if name not in labels}
    if options.ci:
        met = [meets_targets(scorer, runs, labels), score_planted(scorer, healthy, seed=1)]
        return 0 if all(met) else 1
    score_real(scorer, runs, labels)
    for seed in range(options.seeds):
        score_planted(scorer, healthy, seed)
    return 0


if __name__ == "__main__":
    sys.exit(main())
