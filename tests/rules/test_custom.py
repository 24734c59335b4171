import math
import re
from pathlib import Path

import msgspec
import pytest
import yaml

from tests.support.scenario import eval_rows, judge, noisy
from watcher.model.rows import Row
from watcher.rules.base import Context
from watcher.settings import CustomRule


def logged(**series):
    columns = zip(*series.values(), strict=True)
    return [Row(10 * n, dict(zip(series, row, strict=True))) for n, row in enumerate(columns, 1)]


def mixed(*histories):
    return sorted((row for rows in histories for row in rows), key=lambda row: row.step)


def rule(when, **options):
    return (CustomRule(name="mine", when=when, **options),)


def found(rows, rules):
    history = judge(rows, custom_rules=rules)
    assert not history.failures
    return [each for each in history.row_incidents.incidents if each.key == rules[0].name]


def spans(rows, when, **options):
    return [(each.step, each.end_step) for each in found(rows, rule(when, **options))]


def test_opens_after_for_rows_and_points_before_the_streak():
    rows = logged(kl=[1, 20, 20, 1, 20, 20, 30, *[1] * 5])
    (incident,) = found(rows, rule("kl > 10", for_rows=3))
    assert (incident.step, incident.end_step, incident.fault.good_step) == (70, 120, 40)
    assert incident.fault.rule == "mine"
    assert incident.fault.message == "kl > 10 has held for 3 rows: kl is 30."
    assert (70, 30) in incident.trace


def test_a_value_that_hovers_at_the_threshold_does_not_flap():
    assert len(spans(logged(kl=noisy(10, 2000)), "kl > 10")) <= 2


@pytest.mark.parametrize(
    ("when", "step"),
    [
        ("mean(x, 3) > 0", 30),
        ("mean(x, 2) == 6", 40),
        ("min(x, 2) > 3", 40),
        ("max(x, 3) == 8", 40),
        ("change(x, 3) == 6", 40),
        ("abs(1 - x) > 2", 30),
        ("mean(x > 1, 2) == 1", 30),
        ("change(mean(x, 2), 2) == 3", 40),
        ("x > 1 and step >= 40", 40),
        ("step == 20 or x > 99", 20),
    ],
)
def test_functions(when, step):
    assert spans(logged(x=[1, 2, 4, 8]), when) == [(step, None)]


def test_a_slash_between_two_keys_divides_with_the_usual_precedence():
    rows = logged(loss=[1, 4], grad_norm=[1, 2])
    assert spans(rows, "loss/grad_norm == 2") == [(20, None)]
    assert spans(rows, "8/loss/grad_norm == 1") == [(20, None)]


def test_rows_without_the_key_do_not_break_a_streak():
    rows = mixed(logged(kl=[20] * 3), eval_rows(10, eval_loss=[1.0] * 3))
    assert spans(rows, "kl > 10", for_rows=3) == [(30, None)]


def test_a_mix_of_train_and_eval_keys_is_judged_once_per_evaluation():
    first = Row(0, {"eval_loss": 9.0}, evals={"eval_loss": 9.0})
    rows = mixed([first], logged(loss=[1.0] * 40), eval_rows(eval_loss=[1.0, 2.0, 2.0, 2.0]))
    assert spans(rows, "eval_loss > 1.5 * loss") == [(200, None)]
    assert spans(rows, "eval_loss > 1.5 * loss", for_rows=2) == [(300, None)]


def test_two_eval_sets_are_compared_within_one_evaluation():
    rows = mixed(eval_rows(eval_a=[1.0, 3.0, 5.0]), eval_rows(eval_b=[2.0, 4.0, 4.5]))
    assert spans(rows, "eval_a > eval_b") == [(300, None)]


def test_one_side_of_an_or_does_not_wait_for_the_other():
    assert spans(logged(kl=[1, 20, *[1] * 5]), "kl > 10 or eval_loss > 3") == [(20, 70)]


def test_nan_does_not_resolve_but_can_be_tested_for():
    rows = logged(kl=[20, *[math.nan] * 9])
    assert spans(rows, "kl > 10") == [(10, None)]
    assert spans(rows, "isnan(kl)") == [(20, None)]


def test_a_window_leaves_out_an_overflow():
    assert spans(logged(x=[1, 1, math.inf, 1, 30]), "mean(x, 2) > 10") == [(50, None)]


@pytest.mark.parametrize("when", ["1 / x > 9", "x ** 0.5 > 1e200", "x ** x < -9", "1 % x > 9"])
def test_impossible_arithmetic_is_unknown(when):
    assert spans(logged(x=[0.0, -1.5, 1e308, math.nan]), when) == []


def test_a_message_fills_keys_and_leaves_the_rest_as_text():
    message = "{kl} at {step}, {loss}, {mean(kl, 1)}, {kl.real} {0} {kl:>9} %s {"
    (incident,) = found(logged(kl=[12.5], loss=[2]), rule("mean(kl,1) > 10", message=message))
    assert incident.fault.message == "12.5 at 10, 2, 12.5, {kl.real} {0} {kl:>9} %s {"


def test_a_key_that_never_appears_is_blind_with_a_suggestion():
    rows = logged(**{"rewards/margins": [1.0]})
    for when, blind in (("rewards/margin < 0", True), ("rewards/margins < 0", False)):
        reasons = judge(rows, custom_rules=rule(when)).blind(Context(custom_rules=rule(when)))
        assert ("did you mean `rewards/margins`" in reasons.get("mine", "")) is blind


def test_editing_a_rule_ends_its_incident():
    history = judge(logged(kl=[20]), custom_rules=rule("kl > 10"))
    history.feed([Row(20, {"kl": 20})], Context(custom_rules=rule("kl > 50")))
    assert [each.end_step for each in history.row_incidents.incidents] == [20]


def test_two_rules_on_one_key_plot_it_once():
    rules = (*rule("kl > 10"), CustomRule(name="other", when="kl > 20"))
    curves = judge(logged(kl=[1, 2]), custom_rules=rules).curves
    assert curves.named["kl"].overview == [(10, 1), (20, 2)]


@pytest.mark.parametrize("size", [1, 7, 50])
def test_batches_do_not_matter(size):
    rows = mixed(logged(a=noisy(1, 150, 0.3), b=[1.0] * 150), eval_rows(eval_c=noisy(1, 15, 0.3)))
    rules = rule("mean(a/b, 3) > 1.3 or eval_c > 2 * a", for_rows=2)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    whole = judge(rows, custom_rules=rules)
    cut = judge(*batches, custom_rules=rules)
    assert found(rows, rules)
    assert [(each.step, each.end_step, each.fault) for each in cut.row_incidents.incidents] == [
        (each.step, each.end_step, each.fault) for each in whole.row_incidents.incidents
    ]


def ramp(start, end, count, noise):
    return [start + (end - start) * n / count + e - 1 for n, e in enumerate(noisy(1, count, noise))]


def margins(values):
    return logged(**{"rewards/margins": values})


def chosen(values):
    return logged(**{"rewards/chosen": values})


HEALTHY_AND_FAULTY = {
    "reward_collapse": (
        logged(reward=ramp(0.2, 0.8, 200, 0.1)),
        logged(reward=ramp(0.2, 0.8, 100, 0.1) + ramp(0.1, 0.1, 30, 0.02)),
    ),
    "prefers_rejected": (margins(ramp(-0.02, 2, 100, 0.1)), margins(ramp(0, -1, 100, 0.1))),
    "chosen_sinking": (chosen(ramp(0, -1.5, 100, 0.3)), chosen(ramp(0, -12, 100, 0.3))),
    "gradient_explosion": (
        logged(grad_norm=[*noisy(1, 120, 0.3), math.inf, 80, *noisy(1, 50, 0.3)]),
        logged(grad_norm=[*noisy(1, 120, 0.3), *(3.0**n for n in range(8))]),
    ),
    "plateau": (
        eval_rows(eval_loss=[2 * 0.98**n for n in range(20)]),
        eval_rows(eval_loss=[2.0, 1.5, 1.3, *noisy(1.2, 8, 0.0005)]),
    ),
}


WINDOWS_ON_WINDOWS = {
    name: CustomRule(name=name, when=when, for_rows=3)
    for name, when in (
        ("reward_collapse", "mean(reward, 20) < 0.5 * max(mean(reward, 20), 50)"),
        ("gradient_explosion", "grad_norm > 10 * min(mean(grad_norm, 15), 5)"),
    )
}


def documented_recipes():
    page = (Path(__file__).parents[2] / "docs/custom-rules.md").read_text()
    blocks = re.findall(r"```yaml\n(.*?)```", page.partition("## Recipes")[2], re.DOTALL)
    entries = [entry for block in blocks for entry in yaml.safe_load(block)["custom_rules"]]
    return {entry["name"]: msgspec.convert(entry, CustomRule) for entry in entries}


@pytest.mark.parametrize("name", sorted({*documented_recipes(), *HEALTHY_AND_FAULTY}))
def test_each_recipe_tells_faulty_from_healthy(name):
    rules, (healthy, faulty) = (
        ((documented_recipes() | WINDOWS_ON_WINDOWS)[name],),
        HEALTHY_AND_FAULTY[name],
    )
    assert found(healthy, rules) == []
    (incident,) = found(faulty, rules)
    assert "{" not in incident.fault.message


@pytest.mark.parametrize("explosion", [[50.0] * 3, [30.0, 900.0, 27_000.0]])
def test_a_window_on_a_window_works_on_a_short_run(explosion):
    rules = (WINDOWS_ON_WINDOWS["gradient_explosion"],)
    (incident,) = found(logged(grad_norm=noisy(1, 25, 0.2) + explosion), rules)
    assert incident.step == 280


def test_a_rule_is_blind_until_its_window_is_full():
    rules = rule("mean(kl, 10) > 1")

    def blind(count):
        history = judge(logged(kl=[0.1] * count), custom_rules=rules)
        return history.blind(Context(custom_rules=rules))

    assert "`mean(kl, 10)` does not have enough rows" in blind(9)["mine"]
    assert "mine" not in blind(10)
