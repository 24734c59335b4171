import pytest

from watcher.frameworks.steps import Trail
from watcher.frameworks.translator import Translator
from watcher.model.rows import GIB, Memory


def translate(*entries):
    return Translator(Trail()).rows(entries)


def gpu(used, capacity=None):
    return (Memory("GPU memory", used * GIB, capacity and capacity * GIB),)


@pytest.mark.parametrize(
    ("logged", "field", "expected"),
    [
        ({"train_runtime": 12.5, "train_tokens_per_second": 9}, "seconds", 12.5),
        ({"train_speed(iter/s)": 0.5}, "seconds", 200),
        ({"train_speed(iter/s)": 0}, "seconds", None),
        ({"train_speed(s/it)": 2.0}, "seconds", 200),
        ({"elapsed_time": "1d 2h 3m 4s", "train_speed(s/it)": 2.0}, "seconds", 93784),
        ({"elapsed_time": "1 day, 2:03:04"}, "seconds", 93784),
        ({"elapsed_time": "45s"}, "seconds", 45),
        ({"elapsed_time": "soon"}, "seconds", None),
        ({"num_input_tokens_seen": 7}, "tokens", 7),
        ({"num_tokens": 7.0}, "tokens", 7),
        ({"tokens/total": 7, "tokens/trainable": 3}, "tokens", 7),
        ({"total_tokens": 0}, "tokens", None),
        ({"throughput": "3173.11"}, "rate", None),
        ({"tokens/train_per_sec_per_gpu": 9.0}, "rate", 9),
        ({"tokens_per_second_per_gpu": 9.0}, "rate", 9),
        ({"step_time": 4.0}, "rate", 0.25),
        ({"memory(GiB)": 4}, "memory", gpu(4)),
        ({"vram_allocated": 3, "vram_reserved": 4}, "memory", gpu(3)),
        ({"memory/max_mem_active(gib)": 3, "memory/device_mem_reserved(gib)": 4}, "memory", gpu(3)),
        ({"memory/max_active (GiB)": 5, "memory/device_reserved (GiB)": 4}, "memory", gpu(5)),
        ({"max_memory_allocated (GB)": 9, "total_memory_available (GB)": 10}, "memory", gpu(9, 10)),
        ({"total_memory_available (GB)": 10}, "memory", ()),
    ],
)
def test_each_key(logged, field, expected):
    entry = {"step": 100, "loss": 1.0, **logged}
    first, again = translate(entry, dict(entry))  # the second takes the quick path
    assert getattr(first, field) == expected
    assert first == again


def test_evals_hold_quality_only():
    quality = {"eval_a_loss": 1.0, "eval_wer": 20.0, "eval_ppl": 3.0}
    others = {"eval_a_steps_per_second": 1, "eval_mem_gpu_alloc_delta": 1, "eval_num_tokens": 1}
    (row,) = translate({"step": 1, "eval_a_runtime": 4.0, **quality, **others})
    assert (row.evals, row.eval_seconds, row.loss) == (quality, 4.0, None)


def test_a_summary_has_no_loss_and_no_clock():
    (row,) = translate({"step": 9, "train_loss": 2.0, "train_runtime": 50.0})
    assert (row.loss, row.seconds, row.values["train_loss"]) == (None, None, 2.0)


def test_a_history_keeps_to_one_clock():
    rows = translate(
        {"step": 10, "loss": 1.0, "train_speed(iter/s)": 1.0},
        {"step": 10, "eval_loss": 1.0, "train_runtime": 500.0},
        {"step": 20, "loss": 1.0, "train_speed(iter/s)": 1.0, "train_runtime": 510.0},
    )
    assert [row.seconds for row in rows] == [10, None, 20]


def test_nested_numbers_are_values_but_not_evals():
    (row,) = translate({"step": 1, "eval_f1": {"f1": 0.9}, "eval_by": {"a": 1, "b": 2}})
    assert (row.evals, row.values["eval_by/b"]) == ({"eval_f1": 0.9}, 2)
