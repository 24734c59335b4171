"""Works out what the numbers in a printed line are, from the text between them.

Lines that differ only in their numbers share one `Shape`, so this work is done once for them all.
"""

import re
from functools import lru_cache

from msgspec import Struct

from watcher.files.values import MAX_STEP
from watcher.frameworks import dialects
from watcher.frameworks.key_roles import Keys
from watcher.logs import printed_names as names
from watcher.logs.printed_names import EVAL_WORDS, TRAIN_WORDS, LossName
from watcher.logs.printed_parts import Parts
from watcher.logs.printed_wording import NUMBER, reworded

_MOST_NUMBERS, _LONGEST_NAME = 250, 100
_WORTH_READING = re.compile(
    r"(?i)loss|epo|\bep\b|step|\bit|batch|val|test|\bdev\b|%.*/|\]\s*\[|trl|tel\b"
)
_NOT_FIGURES = re.compile(r"^\s*watcher: |Namespace\(|Arguments\(|^\s*File \"|\brtt\b")
_WRAPPER = r"(?:(?:(?<![\w.])[\w.]*(?:[Tt]ensor|[Aa]rray|float\d*))\(\[*)?"
_BEFORE_NUMBER = re.compile(rf"""[\s:='"(\[#*]*{_WRAPPER}[-+]?$""")
_WORD = r"(?<![A-Za-z])[A-Za-z][\w@./-]*+"
_NAME = re.compile(rf"(?:{_WORD} ){{0,3}}{_WORD}(?: ?[(\[][\w/ .-]{{1,20}}[)\]])?$")
_UNIT = re.compile(r"^[A-Za-z/%]+")
_NAME_AFTER = re.compile(r" ?((?:[A-Za-z]+ )?(?:loss|epoch|batch(?:es)?|steps))\b(?!\s*[:=])")
_CELL = re.compile(r"\s*\|\s*([\w/]+)\s+\|\s*-?")
_PHASE = re.compile(
    rf"(?i)(?<![\w/.-])({'|'.join(sorted(EVAL_WORDS | TRAIN_WORDS))})(?![\w/-]|\.py)"
)
_OF_TOTAL = re.compile(r"\s*/\s*|\s+(?:out )?of\s+")
_IN_CLOCK = (":", "-", "/", "T", ",", ".")  # alone between two numbers, they make a date or a time
_EVAL_TITLE = re.compile(
    r"(?i)(?=.*\b(?:metrics|results)\b).*\b(?:val|valid|validation|eval)\b"
    r"|\W*(?:val|validation|eval|evaluation|test)(?: \w+)?:\s*$"
)
# A loss has no unit, and is no part of a file's name or of a line of code in a traceback.
_NOT_A_LOSS_AFTER = re.compile(
    r"%| ?(?:m?s|secs?|seconds?|minutes?|dB|USD|EUR|[KMG]i?B)\b(?!\s*[:=/]|\s+$)"
    r"|\.[a-z]{2,4}\b| \* \S"
)
_PLACE_IN_CODE = re.compile(r"\.(?:py|cc|cpp)$|^cuda$")
_COLUMN_GAP = re.compile(r"\s*[|\t]\s*|\s{2,}")


class Number(Struct, frozen=True, gc=False):
    """One number of a line."""

    at: int  # its place among the line's parts, where text and numbers take turns
    name: str = ""
    sign: float = 1.0


class Count(Struct, frozen=True, gc=False):
    at: int
    total_at: int | None = None
    kind: names.CountKind = "batch"


class Shape(Struct, gc=False, kw_only=True):
    """What the numbers mean in all lines with the same text."""

    loss: Number | None = None
    loss_name: LossName = LossName.GUESSED
    series: str = ""  # the same for all lines that print one loss at one rhythm
    figures: tuple[Number, ...] = ()  # the others that are of training
    evals: tuple[Number, ...] = ()
    rate_at: int = 0  # of the learning rate, if it is among the figures
    epoch: Count | None = None
    count: Count | None = None
    in_evaluation: bool = False  # so its count is of the evaluation's batches
    is_summary: bool = False  # Trainer's last line
    is_eval_title: bool = False  # the next line's figures are of an evaluation
    columns: tuple[str, ...] = ()  # it is the header of a table


class _Named(Struct):
    number: Number
    words: tuple[str, ...]
    of_evaluation: bool


@lru_cache(maxsize=2048)
def shape_of(text: tuple[bytes, ...], keys: Keys, of_evaluation: bool = False) -> Shape | None:
    """Return the shape of a line, given the text around its numbers. `None` is of no interest."""
    whole = b"0".join(text).decode()
    if len(text) > _MOST_NUMBERS or _NOT_FIGURES.search(whole):
        return None
    if not (keys or _WORTH_READING.search(whole)):
        return None
    line = reworded(NUMBER.join(each.decode() for each in text))
    shape = _Line(line.split(NUMBER), keys, of_evaluation=of_evaluation).shape()
    if not (shape.loss or shape.evals or shape.figures or shape.count or shape.epoch):
        shape.is_eval_title = bool(_EVAL_TITLE.match(whole))
        shape.columns = _columns(whole, keys) if len(text) == 1 else ()
        return shape if shape.is_eval_title or shape.columns else None
    return shape


class _Line:
    """Reads a line from left to right. `text[n]` stands before number `n`, and after the last."""

    def __init__(self, text: list[str], keys: Keys, *, of_evaluation: bool) -> None:
        self._text, self._keys = text, keys
        self._renamed = {dialects.plain(logged): name for name, logged in keys}
        self._in_evaluation = self._starts_in_evaluation = of_evaluation
        self._named: list[_Named] = []
        self._counts: list[Count] = []
        at = 0
        while at < len(text) - 1:
            at += self._read(at)

    def _read(self, at: int) -> int:
        """Take in one number, and return how many that used up."""
        text = self._text
        before, after = text[at], text[at + 1]
        name = self._name_of(at)
        for word in _PHASE.findall(before):
            self._in_evaluation = word.lower() in EVAL_WORDS
        if not self._named:
            self._starts_in_evaluation = self._in_evaluation
        has_next = at + 2 < len(text)
        if has_next and _OF_TOTAL.fullmatch(after):
            return self._read_fraction(at, name)
        is_pair = has_next and before.endswith("[") and text[at + 2].startswith("]")
        if is_pair and after.strip() == "," and (not name or name.lower() == "epoch"):
            self._counts += [Count(2 * at + 1, None, "epoch"), Count(2 * at + 3)]
            return 2
        if (has_next and after == ":") or (at and before in _IN_CLOCK and not name):
            return 1
        words = names.words_of(name)
        kind = None if after.startswith("%") else names.as_count(words)  # Steps: 50%
        if after.replace(" ", "") in ("[", "][") and (not name or _PHASE.fullmatch(name)):
            kind = "epoch"  # Train: 3 [50/400]
        if kind:
            self._counts.append(Count(2 * at + 1, None, kind))
        elif words:
            self._add_figure(at, name, words)
        return 1

    def _read_fraction(self, at: int, name: str) -> int:
        text = self._text
        before, after = text[at], text[at + 2]
        if at + 3 < len(text) and after == "/":
            return 3  # a date
        if at + 4 < len(text) and after == " " and text[at + 3] == ":":
            return 2  # a date with no year, and then a time
        kind = names.as_count(names.words_of(name))
        is_bar = "%" in before[:2] and not re.search("[A-Za-z]", before)
        if is_bar or (kind is None and re.match(r" *(\[[=>.]+\]|\[? {20})", after)):
            kind = "bar"
        elif kind is None and (not name or re.search(r"\[\W*$", before) or _PHASE.fullmatch(name)):
            kind = "batch"
        if kind:
            self._counts.append(Count(2 * at + 1, 2 * at + 3, kind))
        return 2

    def _name_of(self, at: int) -> str:
        """Return the name before a number or, failing that, a telling one after it."""
        before, after = self._text[at], self._text[at + 1]
        if at == 0 and (cell := _CELL.fullmatch(before)):
            return cell[1]
        used = _NAME_AFTER.match(before) if at and not _name_in(self._text[at - 1]) else None
        start = used.end() if used and not _BEFORE_NUMBER.fullmatch(before, used.end()) else 0
        name = _name_in(before[start:] if start or not at else _UNIT.sub("", before))
        if not name and (found := _NAME_AFTER.match(after)):
            is_next_name = at + 2 < len(self._text) and _BEFORE_NUMBER.fullmatch(after, found.end())
            name = "" if is_next_name else found[1]
        return self._renamed.get(dialects.plain(name), name)

    def _add_figure(self, at: int, name: str, words: tuple[str, ...]) -> None:
        before, after = self._text[at], self._text[at + 1]
        is_like_loss = "loss" in words or names.as_loss(name, words) is not None
        if is_like_loss and (_NOT_A_LOSS_AFTER.match(after) or before.endswith("==")):
            return
        if "loss" not in words and re.search(r"(?i)\bloss(es)?\W+\w+\W*$", before):
            words = (*words, "loss")  # Loss: train 0.5
        is_eval = not EVAL_WORDS.isdisjoint(words)
        if not is_eval and TRAIN_WORDS.isdisjoint(words):
            is_eval = self._in_evaluation
        is_negative = before.endswith("-") and not before[-2:-1].isalnum()
        # An evaluation's result is the mean in brackets, and not the last batch's figure.
        has_mean = after.strip() == "(" and self._text[at + 2 :][:1] != [] and is_eval
        has_mean = has_mean and self._text[at + 2].startswith(")")
        number = Number(2 * (at + has_mean) + 1, name, -1.0 if is_negative else 1.0)
        self._named.append(_Named(number, words, is_eval))

    def shape(self) -> Shape:
        shape = Shape(in_evaluation=self._starts_in_evaluation)
        shape.epoch, shape.count = self._position()
        users_loss = dict(self._keys).get("loss")
        trained = [each for each in self._named if not each.of_evaluation]
        shape.is_summary = {"train_runtime", "train_loss"} <= {e.number.name for e in trained}
        if loss := self._loss(trained, counted=bool(shape.epoch or shape.count)):
            shape.loss_name, found = loss
            shape.loss = Number(
                found.at, users_loss if users_loss and shape.loss_name == 0 else "loss", found.sign
            )
            counted = "" if shape.count is None else "#"
            shape.series = counted + " ".join(names.words_of(found.name)[-2:])
        figures = {
            names.as_figure(each.number.name, each.words): each.number
            for each in reversed(trained)
            if not (loss and each.number is loss[1]) and _is_plain_figure(each.number.name)
        }
        shape.figures = tuple(Number(n.at, name, n.sign) for name, n in figures.items())[::-1]
        shape.rate_at = figures["learning_rate"].at if "learning_rate" in figures else 0
        shape.evals = self._evals([each for each in self._named if each.of_evaluation])
        return shape

    def _position(self) -> tuple[Count | None, Count | None]:
        """Return the line's epoch, and the best of its counts of steps."""
        epochs = [each for each in self._counts if each.kind == "epoch"]
        others = [each for each in self._counts if each.kind != "epoch"]
        if not epochs and len(others) > 1 and others[0].kind == "batch" and others[0].total_at:
            epochs = [others.pop(0)]  # [3/10][50/400]

        def rank(count: Count) -> tuple[bool, bool, bool]:
            name = self._text[count.at // 2].lower()
            is_of_run = re.search(r"(global|total|num)\W?_?\w+\W*$", name)
            is_prefix = count.kind == "batch" and bool(epochs) and count.at < epochs[0].at
            return not is_of_run, count.kind != "step", is_prefix  # such as a rank: (0/4) Epoch 1

        return next(iter(epochs), None), min(others, key=rank, default=None)

    def _loss(self, named: list[_Named], *, counted: bool) -> tuple[LossName, Number] | None:
        found = []
        for each in named:
            kind = names.as_loss(each.number.name, each.words)
            if each.number.name == "loss" and "loss" in dict(self._keys):
                kind = LossName.NAMED_BY_USER
            if kind is not None and (counted or kind is not LossName.GUESSED):
                found.append((kind, "total" not in each.words, each.number.at, each.number))
        return (min(found)[0], min(found)[-1]) if found else None

    def _evals(self, named: list[_Named]) -> tuple[Number, ...]:
        loss = self._loss(named, counted=True)
        is_whole = loss is not None and loss[0] is not LossName.TERM  # terms trade off
        evals: dict[str, Number] = {}
        for each in named:
            number = each.number
            if loss and is_whole and number is loss[1]:
                name = "loss"
            elif names.is_score(each.words):
                parts = dialects.plain(number.name).split("_")
                name = "_".join(part for part in parts if part not in EVAL_WORDS)
            else:
                continue
            evals.setdefault(name, Number(number.at, f"eval_{name}", number.sign))
        return tuple(evals.values())


@lru_cache(maxsize=4096)
def _name_in(text: str) -> str:
    """Return the name that ends the text before a number."""
    text = _BEFORE_NUMBER.sub("", text[-_LONGEST_NAME:], count=1)
    found = _NAME.search(text)
    return found[0].rstrip(".-") if found else ""


def _is_plain_figure(name: str) -> bool:
    """Return whether a figure can go under its printed name. A printed time has no known unit."""
    known = dialects.plain(name)
    is_time = name in dialects.CLOCKS or name in dialects.RATES or name in dialects.TOKENS
    is_known = known in dialects.PROGRESS or known in dialects.LOSSES
    return not (is_time or is_known or _PLACE_IN_CODE.search(name))


def _columns(line: str, keys: Keys) -> tuple[str, ...]:
    """Return the names in the line, if it is the header of a table that holds a loss."""
    line = line.strip(" |\t")
    columns = _COLUMN_GAP.split(line) if _COLUMN_GAP.search(line) else re.split(r", ?| ", line)
    wanted = {dialects.plain(logged) for _, logged in keys}
    words = [names.words_of(each) for each in columns]
    has_loss = any(map(names.as_loss, columns, words)) or wanted & set(map(dialects.plain, columns))
    is_header = has_loss and any(map(names.as_count, words)) and len(columns) < 30
    return tuple(columns) if is_header and max(map(len, columns)) < 30 else ()


def number_of(printed: bytes) -> float:
    try:
        return float(printed)
    except ValueError:  # a comma marks thousands beside a point, and else the decimals
        is_decimal = b"." not in printed and printed.count(b",") == 1
        return float(printed.replace(b",", b"." if is_decimal else b""))


def whole_of(printed: bytes) -> int:
    if len(printed) < 16 and printed.isdigit():
        return int(printed)
    value = float(printed.replace(b",", b""))
    return int(value) if value < MAX_STEP else 0


def total_of(count: Count, parts: Parts) -> int:
    return whole_of(parts[count.total_at]) if count.total_at else 0
