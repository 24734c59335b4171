"""Made-up output, in the many shapes that scripts print."""

import json
import math
import random
import tracemalloc

import pytest

from watcher.cli.main import main
from watcher.logs.cursor import LogCursor
from watcher.logs.parser import ParserOptions
from watcher.logs.printed import PrintedParser
from watcher.model.codec import pack, unpack

BAR = "{p:3d}%|\N{FULL BLOCK}\N{FULL BLOCK}  | {b}/10 [00:0{b}<00:10,  1.50it/s"
# n is the step, e the epoch and b the batch in it; x is the loss, and v that of an evaluation.
# Each shape has its line for a step, and the lines that end an epoch.
COUNTED = {
    "words": ("step {n} loss {x}", "step {n} val loss {v}"),
    "equals": ("step={n} loss={x} lr=1e-04", "eval_loss={v}"),
    "tutorial": (
        "Epoch [{e}/4], Step [{b}/10], Loss: {x}",
        "Test set: Average loss: {v}, Accuracy: 98/100 (98%)",
    ),
    "pair": ("[{e}, {b:5d}] loss: {x}", "Validation Loss: {v}"),
    "tensor": (
        "iter {n} loss tensor({x}, device='cuda:0', grad_fn=<NllLossBackward0>)",
        "dev loss tensor({v})",
    ),
    "numpy": ("{{'step': {n}, 'loss': np.float32({x})}}", "{{'val/loss': np.float32({v})}}"),
    "json": ('12:00:01 INFO {{"global_step": {n}, "train/loss": "{x}"}}', '{{"eval/loss": {v}}}'),
    "z-scores": (
        "step {n:4d}/40 | loss {x} (+nanz)| norm 0.5000 (+nanz)| lr 1.00e-04 | nanms",
        "val loss {v}",
    ),
    "coloured": (
        "\x1b[31mstep: {n:2}  \x1b[32mloss: {x}  \x1b[33mmemory: 1.2GiB(3%)\x1b[0m",
        "\x1b[1mvalidate step: {n}  loss: {v}",
    ),
    "glued": (
        "[n1] 2024-01-02 03:04:05,678 (trainer:7) INFO: {e}epoch:train:1-{b}batch:"
        " iter_time=0.1, loss_ctc=9.5, loss={x}, loss_scale=65536.0",
        "{e}epoch results: [valid] loss_ctc=3.5, loss={v}",
    ),
    "repeated evaluation": (
        "0: Training epoch {e}, iteration {b}/10 | global_step: {n} | reduced_train_loss: {x}",
        "0: Validation: iteration 5/5 | val_loss: {v}",
    ),
    "bar": (f"\rEpoch {{e}}: {BAR}, loss={{x}}]", f"\rValidation: {BAR}, loss={{v}}]"),
    "bar with no epoch": (f"\r{BAR}, avr_loss={{x}}]", "\nvalid_loss: {v}"),
    "title of a bar": (f"\r{{e}}|{{n}}|Loss: {{x}}: {BAR}]", "\nvalid_loss: {v}"),
    "heavy rules": (
        "\r\x1b[1m{b}/10\x1b[0m \x1b[32m" + "\u2501" * 20 + "\x1b[0m 1s 2ms/step - loss: {x}",
        "\r10/10 " + "\u2501" * 20 + " 1s 2ms/step - loss: {x} - val_loss: {v}",
    ),
    "mean in brackets": (
        "Epoch: [{e}][{b}/10]\tTime 0.1 (0.2)\tLoss {x} (7.7)\tAcc@1 1.0 (2.0)",
        "Test: [1/9]\tLoss 8.0 (8.0)\nTest: [9/9]\tLoss 9.0 ({v})\nTest (EMA): [9/9]\tLoss 6.0",
    ),
    "name after": ("{n} steps, {x} avg loss, 0.001 rate, 64 images", "Evaluating: loss {v}"),
    "one name a line": (
        "| total_steps | {n} |\n| value_loss | 5.5 |\n| loss | {x} |",
        "| eval/loss | {v} |",
    ),
    "no spaces": ("Epoch{e} Iter{n} TrainLoss:{x}", "Epoch{e} valloss:{v}"),
    "parts": ("it {n} | kl_loss 0.25 | total loss {x} | best loss inf", "[val] it {n} loss {v}"),
    "another word": ("Iteration {n}, cost = {x}", "Testing cost = {v}"),
    "a mean as well": (
        "Batch {b}/10 of epoch {e} - loss: {x}",
        "Epoch {e} done, average loss: 55.5\nEpoch {e} - Loss (val): {v}",
    ),
    "two fractions": (
        "[2024-01-02 03:04:05 net](main.py 22): INFO Train: [{e}/4][{b}/10]\teta 0:01:02"
        " lr 0.000100\ttime 0.5 (0.5)\tloss {x} (7.7)\tgrad_norm inf (nan)\tloss_scale 8.0 (8.0)",
        "INFO Test: [8/9]\tTime 0.1 (0.1)\tLoss 9.0 ({v})",
    ),
    "a table with a total": (
        "  Epoch  gpu_mem  box  total  img_size\n  {e}/4  1.5G  0.05  {x}  640: " + BAR + "]",
        "val loss {v}",
    ),
    "a date with no year": (
        "[11/22 10:00:00 d2.utils.events]:  eta: 1:02:03  iter: {n}  total_loss: {x}  loss_a: 0.1",
        "[11/22 10:00:00 d2]: validation_loss: {v}",
    ),
    "no colon before the batch": (
        "2024-01-02 03:04:05 | INFO | train_inner | epoch 00{e}:  {b} / 10 loss={x}, nll_loss=0.5",
        "2024-01-02 03:04:05 | INFO | valid | epoch 00{e} | valid on 'valid' subset | loss {v}",
    ),
    "a generator": ("(epoch: {e}, iters: {b}, time: 0.3) D_A: 0.3 G_A: {x}", "test_loss {v}"),
    "a bar titled steps": (
        "\rSteps: {p:3d}%|##  | {n}/40 [00:01<00:10, 1.50it/s, step_loss={x}]",
        "\nvalid_loss: {v}",
    ),
    "a rank of a total": ("[h1:0/4] INFO: {e}epoch:train:1-{b}batch: loss={x}", "dev loss {v}"),
    "a sentence": ("Loss (one batch) at step {n}: {x}", "Validation loss after {e} epochs is {v}"),
    "a cost": ("Cost after iteration {n}: {x}", "Test Error: \n Accuracy: 64.9%, Avg loss: {v}"),
    "Lightning's suffixes": (
        f"\rEpoch {{e}}: {BAR}, train_acc_step=0.5, train_loss_step={{x}}]",
        "\nval_loss_epoch={v}",
    ),
    "two for one name": ("step {n} loss/acc: {x}/0.9", "LOSS train 7.5 valid {v}"),
    "a tuple": ("('step', {n}, 'loss', {x})", "train/val loss: 7.5 / {v}"),
    "the step last": ("Loss: {x} at step {n}", "Loss (train/test): 7.5/{v}"),
    "a rank before the epoch": ("(0/4) Epoch {e}, batch {b}, l_pix: {x}", "val/main/loss {v}"),
    "arrows": ("==> step {n} -> loss -> {x}", "val loss - {v}"),
    "Chinese": ("训练次数: {n}。训练损失: {x}", "整体测试集上的Loss: {v}"),
    "each rank": ("[rank0] step {n} loss {x}\n[rank1] step {n} loss {x}", "test loss {v}"),
}
NOT_TRAINING = [
    "64 bytes from h: time=0.04 ms\n3 packets transmitted, 0.0% packet loss, time 2003ms\n" * 3,
    "loss_scale ..... 12.0\nloss_weight: 0.5\nlabel_loss: 0.1\nepochs: 10\n" * 4,
    "    loss = 0.5 * error\n    loss = 0.25 * error\n",
    "step 1/9 done, cost 1.5s\nstep 2/9 done, cost 1.6 seconds\nbatch 3, total 2.5 ms, ok\n",
    "Downloading metric_loss-1.2.whl\nDownloading metric_loss-1.3.whl\n",
    "rtt=1.5 loss=0.1\nrtt=1.7 loss=0.2\nstep 1: a net loss of 2.5 USD\n",
    "Namespace(epoch=3, loss=0.5, step=10)\n",
    "step 1/3 : FROM python:3.11\nstep 2/3 : RUN pip install loss==1.2\n",
    "watcher: [critical] gpt: non_finite at step 5: loss nan\n" * 3,
    "Epoch 1: saved to model_loss_0.53.pt\nEpoch 2: saved to model_loss_0.41.pt\n",
]


def loss_at(step):
    return round(1 + 3 / (step + 1), 4)


def printed(name, losses=loss_at):
    lines = []
    for n in range(1, 41):
        e, b = (n + 9) // 10, (n - 1) % 10 + 1
        fields = {"n": n, "e": e, "b": b, "p": 10 * b, "x": losses(n), "v": 2 + 1 / 2**e}
        lines += [each.format(**fields) for each in COUNTED[name][: 1 + (b == 10)]]
    return "\n".join(lines) + "\n"


def parse(text, *, keys=(), piece=None):
    """Feed it in pieces, storing the cursor after each as the daemon does."""
    data = text if isinstance(text, bytes) else text.encode()
    cursor, rows = LogCursor(), []
    for end in [*range(piece or len(data), len(data), piece or 1), len(data)]:
        parser = PrintedParser(cursor, ParserOptions(keys=keys, marks_rows=False))
        parser.feed(data[cursor.offset : end], is_last=True)
        kept = [row for row in rows if parser.cut is None or row.step <= parser.cut]
        rows = kept + [each.row for each in parser.records]
        cursor = unpack(pack(parser.cursor), PrintedParser.cursor_class)
    return rows, cursor


def losses_of(rows):
    return [(row.step, row.loss) for row in rows if row.loss is not None]


@pytest.mark.parametrize("piece", [None, 37])
@pytest.mark.parametrize("name", COUNTED)
def test_every_loss_is_found_at_its_step(name, piece):
    rows, _ = parse(printed(name), piece=piece)
    assert losses_of(rows)[-38:] == [(n, loss_at(n)) for n in range(3, 41)]
    evals = [(row.step, row.evals["eval_loss"]) for row in rows if "eval_loss" in (row.evals or ())]
    assert evals == [(10 * e, 2 + 1 / 2**e) for e in (1, 2, 3, 4)]


@pytest.mark.parametrize("name", COUNTED)
def test_a_nan_is_read_wherever_it_is_printed(name):
    rows, _ = parse(printed(name, lambda n: "nan" if n == 21 else loss_at(n)))
    assert [step for step, loss in losses_of(rows) if math.isnan(loss)] == [21]


@pytest.mark.parametrize(
    ("after", "rules"),
    [
        (loss_at, set()),
        (lambda n: "nan", {"non_finite"}),
        (lambda n: round(1.5 ** (n - 19), 4), {"loss_spike", "loss_divergence"}),
    ],
)
@pytest.mark.parametrize("name", ["words", "tutorial", "bar"])
def test_check_catches_a_fault_in_the_middle(tmp_path, capsys, name, after, rules):
    text = printed(name, lambda n: loss_at(n + 20) if n < 25 else after(n + 20))
    (tmp_path / "train.log").write_text(text)
    assert main(["check", str(tmp_path / "train.log"), "--format", "json"]) == bool(rules)
    found = {json.loads(line)["rule"] for line in capsys.readouterr().out.splitlines()}
    assert found <= rules and bool(found) == bool(rules)


@pytest.mark.parametrize("text", NOT_TRAINING)
def test_other_output_gives_no_rows(text):
    rows, cursor = parse(text)
    assert (rows, cursor.loss_key) == ([], "")


def test_the_rate_the_norm_and_the_total():
    rows, cursor = parse(printed("z-scores"))
    assert (rows[0].learning_rate, rows[0].grad_norm) == (1e-4, 0.5)
    assert (cursor.max_steps, cursor.ended) == (40, True)


def test_the_end_of_an_epoch_is_not_the_end_of_the_run():
    text = printed("tutorial")
    _, cursor = parse(text[: text.index("Epoch [2")])
    assert (cursor.max_steps, cursor.ended) == (40, False)
    assert parse(text)[1].ended
    assert not parse(printed("bar with no epoch"))[1].ended


@pytest.mark.parametrize(
    "text",
    [
        "loss: 3.5\nloss: -2.5e-1\nloss: 1,234.5\n",
        "Loss = 3,5; lr = 0,1\nLoss = -0,25; lr = 0,1\nLoss = 1234,5; lr = 0,1\n",
        "".join(f"tensor({x}, grad_fn=<MseLossBackward0>)\n" for x in (3.5, -0.25, 1234.5)),
        "Epoch 1\nLoss = 3.5\nEpoch 2\nLoss = -0.25\nEpoch 3\nLoss = 1234.5\n",
        "epoch  train_loss  accuracy\n1  3.5  0.1\n2  -0.25  0.2\n3  1234.5  0.3\n",
        "| Step | Training Loss |\n|---|---|\n| 1 | 3.5 |\n| 2 | -0.25 |\n| 3 | 1234.5 |\n",
    ],
)
def test_bare_losses_and_tables(text):
    assert losses_of(parse(text)[0]) == [(1, 3.5), (2, -0.25), (3, 1234.5)]


def test_trainers_lines_take_their_step_from_its_bar_and_its_summary_is_no_row():
    bar = "\r 5%|#| {}/20 [00:01<00:09, 1.5it/s]"
    text = "".join(f"{bar.format(n)}{{'loss': '{9 / n}', 'epoch': '{n / 20}'}}\n" for n in (5, 10))
    rows, cursor = parse(text + "{'train_runtime': '7.5', 'train_loss': '1.35', 'epoch': '1'}\n")
    assert (losses_of(rows), cursor.max_steps, cursor.ended) == ([(5, 1.8), (10, 0.9)], 20, True)


def test_a_bar_that_is_drawn_again_gives_each_loss_once():
    draws = [(1, 3.0), (2, 3.0), (2, 2.0), (3, 2.0), (3, 1.0)]
    text = "".join(f"\r{BAR.format(p=b, b=b)}, loss={x}]" for b, x in draws) + "\n"
    assert losses_of(parse(text)[0]) == [(1, 3.0), (2, 2.0), (3, 1.0)]


@pytest.mark.parametrize("name", ["words", "tutorial", "bar with no epoch"])
def test_a_second_run_in_the_file_replaces_the_first(name):
    first = printed(name, lambda n: loss_at(n) if n < 30 else "nan")
    assert losses_of(parse(first + printed(name))[0]) == losses_of(parse(printed(name))[0])


def test_check_reports_an_earlier_runs_fault_as_ended(tmp_path, capsys):
    first = printed("words", lambda n: loss_at(n) if n < 30 else "nan")
    (tmp_path / "train.log").write_text(printed("words") + first + printed("words"))
    assert main(["check", str(tmp_path / "train.log"), "--format", "json"]) == 1
    [found] = map(json.loads, capsys.readouterr().out.splitlines())
    assert (found["rule"], found["step"], found["end_step"]) == ("non_finite", 30, 40)


def test_a_slower_ranks_nan_is_kept():
    text = printed("words") + "step 39 loss nan\n"
    assert math.isnan(parse(text)[0][-1].loss)


def test_a_step_that_goes_on_through_the_epochs_ends_at_its_total():
    text = "".join(f"Epoch {(n + 1) // 2}/3 step {n}/6 loss {1 / n}\n" for n in range(1, 7))
    rows, cursor = parse(text)
    assert (rows[-1].step, cursor.max_steps, cursor.ended) == (6, 6, True)


@pytest.mark.parametrize("seed", range(4))
def test_any_numbers_in_any_lines_give_steps_in_order(seed):
    rng = random.Random(seed)
    numbers = ["0", "1", "2", "7", "10", "0.5", "nan", "inf", "1e999", "9" * 30, "1,000", "-3"]
    shapes = [
        each.replace(":5d", "").replace(":4d", "") for pair in COUNTED.values() for each in pair
    ]
    for _ in range(40):
        some = rng.choices(rng.sample(shapes, 3), k=30)
        fields = ({name: rng.choice(numbers) for name in "nebxv"} for _ in some)
        text = "".join(a.format(p=5, **b) + "\n" for a, b in zip(some, fields, strict=True))
        steps = [row.step for row in parse(text)[0]]
        assert steps == sorted(steps) and all(0 <= each <= 2**62 for each in steps)


def test_keys_name_a_loss_that_cannot_be_guessed():
    text = "".join(f"step {n} G_B: {1 / n:.2f} D loss: 0.7\n" for n in (1, 2, 4))
    assert losses_of(parse(text, keys=(("loss", "G_B"),))[0]) == [(1, 1), (2, 0.5), (4, 0.25)]
    rows, cursor = parse(text.replace("D loss", "D_A"))
    assert (rows, cursor.keys) == ([], ("G_B", "D_A"))


@pytest.mark.parametrize(
    "chunk",
    [
        lambda rng: rng.randbytes(2**15),
        lambda rng: b"loss 1 " * 5000,
        lambda rng: b"".join(
            b"step 1 loss 1.5 %s 2.5\n" % bytes(rng.choices(b"abcdefgh", k=12)) for _ in range(100)
        ),
    ],
    ids=["binary", "one endless line", "thousands of names"],
)
def test_bad_input_is_passed_in_bounded_memory(chunk):
    rng, parser = random.Random(0), PrintedParser(LogCursor(), ParserOptions(marks_rows=False))
    tracemalloc.start()
    fed = 0
    for _ in range(20):
        data = chunk(rng)
        parser.feed(data, is_last=False)
        fed += len(data)
        parser.records.clear()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 and parser.cursor.offset > 0.9 * fed and len(pack(parser.cursor)) < 2e4
    parser.feed(b"\nstep 7 loss 2.5\nstep 8 loss 2.0\n", is_last=True)
    assert parser.records[-1].row.loss == 2.0
