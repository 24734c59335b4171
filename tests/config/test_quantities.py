import pytest

from tests.support.config import errors, load

GIB = 1024**3


def rule(name, key, typed):
    return f"watch: /a\nrules:\n  {name}:\n    {key}: {typed}\n"


GOOD = {
    ("stall", "after"): {
        "30 min": 1800,
        "1h30m": 5400,
        "1 Hour 30 minutes": 5400,
        "1.5h": 5400,
        "90": 90,
        "1e3": 1000,
        "'2d'": 172800,
        "250ms": 0.25,
    },
    ("memory_ceiling", "limit"): {
        "80GB": 80 * GIB,
        "80 GiB": 80 * GIB,
        "80g": 80 * GIB,
        "81920 MiB": 80 * GIB,
        "8e10": 8e10,
    },
    ("eval_regression", "tolerance"): {"1e-4": 0.0001, "90%": 0.9, "5 %": 0.05, ".5": 0.5},
    ("eval_regression", "patience"): {"010": 10, "3.0": 3, "'3'": 3, "1_000": 1000},
    ("loss_spike", "sensitivity"): {"High": "high"},
    ("stall", "enabled"): {"Off": False, "no": False, "'false'": False, "ON": True},
}
BAD = {
    ("stall", "after"): ["1:30", "0", "-5s", "nan", ".inf", "1e99", "1,5h", "1h30", "off", "2 mo"],
    ("memory_ceiling", "limit"): ["80", "90%", "80 GG", "0GB", "1,5GB"],
    ("eval_regression", "tolerance"): ["90", "0", "101%", "0,9", "true"],
    ("eval_regression", "patience"): ["2.5", "0", "true", "9" * 5000, "2026-13-01", "0x_"],
}


@pytest.mark.parametrize(
    ("name", "key", "typed", "value"),
    [(*where, *pair) for where, pairs in GOOD.items() for pair in pairs.items()],
)
def test_values_as_people_type_them(tmp_path, name, key, typed, value):
    assert getattr(getattr(load(tmp_path, rule(name, key, typed)).rules, name), key) == value


@pytest.mark.parametrize(("name", "key"), BAD)
def test_unclear_values_are_refused_with_the_form_to_use(tmp_path, name, key):
    for typed in BAD[name, key]:
        (error,) = errors(tmp_path, rule(name, key, typed))
        assert error.startswith(f"4: rules.{name}.{key}: ") and "; write a" in error


def test_reminders_can_be_off(tmp_path):
    assert load(tmp_path, "watch: /a\nremind_after: off").remind_after is None
    assert load(tmp_path, "watch: /a\nremind_after: 1d").remind_after == 86400
