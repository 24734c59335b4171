"""Long stretches of like entries are read at once, and must give what one by one gives."""

import json
import random

import pytest

from watcher.frameworks.steps import Trail
from watcher.frameworks.translator import Translator
from watcher.logs.cursor import LogCursor
from watcher.logs.json_lines import JsonLinesParser
from watcher.logs.parser import ParserOptions

ODD = [None, True, "1.5", "n/a", float("nan"), 2**70, -1, 0, 2.5, [0.5], {"a": 1, "b": 2}]
KEYS = [(), (), (("step", "n"),), (("loss", "lr"), ("grad_norm", "loss"))]


def plain(step, seconds, total):
    return {"step": step, "n": 2 * step, "loss": 9 / (step + 1), "lr": 0.1, "max_steps": total}


def dated(step, seconds, total):
    return {"iter": step % 90, "epoch": step // 90, "metrics": {"loss": 0.5}, "time": 2e9 + seconds}


def factory(step, seconds, total):
    clock = f"0:{seconds // 60 % 60:02}:{seconds % 60:02}"
    progress = {"current_steps": step, "total_steps": total, "elapsed_time": clock}
    return progress | {"loss": 9 / (step + 1), "lr": 0.1, "remaining_time": "1 day, 0:00:01"}


def swift(step, seconds, total):
    return {"loss": 1.5, "global_step/max_steps": f"{step}/{total}", "elapsed_time": f"{seconds}s"}


def entries(dice, entry_of):
    """A run with what can break a stretch: resumes, repeats, evaluations and odd values."""
    step, seconds, total, found = 0, 0, dice.choice([150, 1000]), []
    for _ in range(300):
        step, seconds = step + 1, seconds + dice.randrange(3)
        entry = entry_of(step, seconds, total)
        match dice.randrange(350):
            case 0:
                step, seconds = dice.randrange(step), 0
            case 1:
                seconds = 0
            case 2:
                found.append(entry)
            case 3:
                found.append({"step": step, "eval_loss": 1.0})
            case 4 | 5:
                entry[dice.choice(list(entry))] = dice.choice(ODD)
            case 6:
                total += 100
        found.append(entry)
    return found


class CountingParser(JsonLinesParser):
    passed_over = 0

    def pass_over(self, lines, rows):
        self.passed_over += len(rows)
        super().pass_over(lines, rows)


@pytest.mark.parametrize("entry_of", [plain, dated, factory, swift])
def test_json_lines_give_the_same_rows_and_cursor(entry_of):
    passed_over = 0
    for seed in range(40):
        dice = random.Random(seed)
        lines = [json.dumps(each).encode() + b"\n" for each in entries(dice, entry_of)]
        options = ParserOptions(dice.choice(KEYS), marks_rows=False)
        at_once, singly = (CountingParser(LogCursor(), options) for _ in range(2))
        for start in range(0, len(lines), 40):
            at_once.feed(b"".join(lines[start : start + 40]), is_last=True)
        for line in lines:
            singly.feed(line, is_last=True)
        outcomes = [
            (repr([record.row for record in each.records]), repr(each.cursor), each.launches)
            for each in (at_once, singly)
        ]
        assert outcomes[0] == outcomes[1], seed
        passed_over += at_once.passed_over
    assert passed_over > 2000


@pytest.mark.parametrize("seed", range(30))
def test_a_trainers_history_gives_the_same_rows(seed):
    dice = random.Random(seed)
    extra = dice.choice([{}, {"train_runtime": 5.0}, {"tab\tbed": 1}])
    text = json.dumps(entries(dice, lambda *place: plain(*place) | extra))
    keys = dice.choice(KEYS)
    at_once, singly = (Translator(Trail(), keys=keys) for _ in range(2))
    expected = [row for entry in json.loads(text) for row in singly.rows([entry])]
    assert repr(at_once.rows(json.loads(text))) == repr(expected)
    assert at_once.trail == singly.trail
