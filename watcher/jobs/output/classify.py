"""Names the first cause of the last attempt in a job's output."""

import codecs
import re
from functools import reduce

from msgspec import Struct, field

from watcher.jobs.output import patterns
from watcher.jobs.output.masking import quote
from watcher.jobs.output.patterns import Weight
from watcher.jobs.output.tracebacks import (
    Traceback,
    Tracebacks,
    split_rank,
    states_exception,
)
from watcher.model.job import Cause, Failure

TAIL_BYTES = 1024**2
_MOST_LINES = 12_000
_LONGEST_LINE = 4000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x00+")
_NUMBER, _NUMBER_MATTERS = re.compile("[0-9]+"), re.compile("code|status|ignal")
_GLUED_BAR = re.compile(r"^.{0,80}?\d+%\|(?:[^|]*\| \d+/\d+ \[[^\]]*\]|[^!-~]*)")
# After an error, so many lines show that the job went on:
_STEPS = 3  # fewer can be another rank's last
_STEPS_IN_GRACE = 60  # a scheduler lets a job run on after its SIGTERM
_STEPS_BUFFERED = 100  # `python -m` flushes its output only after the traceback
_LOGGED = 4
_PLAIN = 3
_PLAIN_AFTER_TRACEBACK = 20  # an exception's text can be many lines long


class _Sign(Struct):
    """A line that tells of a failure."""

    cause: Cause
    weight: Weight
    line: str
    fatal: bool  # a process went down
    traced: bool = False
    aside: bool = False
    rank: str = ""
    place: str | None = None
    script: str = ""


class _Since(Struct):
    """What has been printed since the last sign."""

    steps: set[str] = field(default_factory=set)
    bars: dict[str, str] = {}  # by total: the count last drawn
    bar_steps: int = 0
    logged: int = 0
    plain: int = 0
    preamble: int = 0  # plain lines before the first step
    finished: bool = False
    started: bool = False
    loading: bool = False


def failure_in(tail: bytes) -> Failure | None:
    """Return the failure that a job's output ends in. Only its last `TAIL_BYTES` are read."""
    attempt = _Attempt()
    for at, line in enumerate(_lines(tail)):
        attempt.read(at, line)
    return attempt.failure()


def failure_from(exceptions: list[str], place: str | None = None) -> Failure:
    """Name the cause from the text of an uncaught exception, and of those that it followed from."""
    signs = [_exception_sign(text[:_LONGEST_LINE]) for text in reversed(exceptions)]
    sign = reduce(lambda first, later: later if _says_more(later, first) else first, signs)
    sign.place = place
    return _failure(sign, certain=True)


def may_tell_of_failure(data: bytes) -> bool:
    """Return whether any word suggests a failure, which is far cheaper than `failure_in`."""
    return bool(patterns.ALARMING.search(_decode(data).lower()))


def _decode(data: bytes) -> str:
    is_wide = data.startswith(codecs.BOM_UTF16_LE)  # PowerShell's redirection
    return _ESCAPES.sub("", data.decode("utf-16" if is_wide else "utf-8", "replace"))


def _lines(tail: bytes) -> list[str]:
    lines = _decode(tail[-TAIL_BYTES:]).replace("\r", "\n").rsplit("\n", 2 * _MOST_LINES)
    kept = [line.rstrip() for line in lines[-2 * _MOST_LINES :] if line and not line.isspace()]
    half = _LONGEST_LINE // 2
    # Cut at spaces, so that no half of a secret is left.
    return [
        line
        if len(line) <= _LONGEST_LINE
        else f"{line[:half].rpartition(' ')[0]} … {line[-half:].partition(' ')[2]}"
        for line in kept[-_MOST_LINES:]
    ]


class _Attempt:
    """The signs of failure that nothing printed later has outlived."""

    def __init__(self) -> None:
        self._signs: list[_Sign] = []
        self._since = _Since()
        self._tracebacks = Tracebacks()
        self._several = False  # processes print here
        self._buffered = False
        self._harmless: set[str] = set()
        self._fatal = self._over = self._in_grace = False  # said by any of the signs

    def read(self, at: int, whole: str) -> None:
        rank, line = split_rank(whole)
        if line.startswith(patterns.OWN_LINE) or not line:
            if patterns.OWN_RESTART.match(line):
                self._forget()
            return
        self._several = self._several or bool(rank or patterns.SEVERAL_PROCESSES.search(line))
        traced = self._tracebacks.read(at, rank, line)
        if isinstance(traced, Traceback):
            if not patterns.WARNING.search(line.removesuffix(traced.exception)):
                self._add_exception(traced, rank)
        elif traced:
            self._buffered = self._buffered or line.endswith("in _run_module_as_main")
        elif sign := self._sign_in(line):
            self._add(sign)
        elif self._signs:
            self._note_life(line)

    def failure(self) -> Failure | None:
        if not self._signs or self._went_on(at_end=True):
            return None
        if all(each.aside for each in self._signs):
            return None
        in_doubt = self._since.steps and not (self._over or self._buffered)
        return _failure(_first_cause(self._signs), certain=self._fatal and not in_doubt)

    def _sign_in(self, line: str) -> _Sign | None:
        """Return a line's sign, skipping lines that differ from a harmless one only in numbers."""
        shape = line if _NUMBER_MATTERS.search(line) else _NUMBER.sub("0", line)
        if shape in self._harmless:
            return None
        sign = _line_sign(line) if patterns.ALARMING.search(line.lower()) else None
        if sign is None:
            self._harmless.add(shape)
        return sign

    def _add_exception(self, raised: Traceback, rank: str) -> None:
        sign = _exception_sign(raised.exception)
        sign.fatal = not (raised.caught or raised.aside)
        sign.aside, sign.rank, sign.place = raised.aside, rank, raised.place
        sign.script = raised.script
        if raised.aside:
            sign.weight = max(sign.weight, Weight.SYMPTOM)
        earlier = next((s for s in reversed(self._signs) if s.traced and s.rank == rank), None)
        if raised.chained and earlier:
            # One failure: its last exception states it, unless an earlier one says more.
            if _says_more(sign, earlier):
                earlier.cause, earlier.weight, earlier.line = sign.cause, sign.weight, sign.line
                earlier.place = sign.place
            earlier.fatal = earlier.fatal or sign.fatal
            self._fatal, self._since = self._fatal or sign.fatal, _Since()
            return
        follows = earlier and earlier.fatal and sign.script != earlier.script
        if follows and not self._since.steps and patterns.MISSING_FILE.match(sign.line):
            self._since = _Since()  # the batch script's next command misses this one's results
            return
        is_own = not (self._several or sign.aside) and sign.weight < Weight.EXIT
        if earlier and is_own and (sign.fatal or not earlier.fatal):
            self._forget()  # one process dies only once
        self._add(sign)

    def _add(self, sign: _Sign) -> None:
        since = self._since
        # The other ranks can go on for a while before they miss one that has died.
        has_died = self._fatal or any(each.weight is Weight.LOST_PEER for each in self._signs)
        misses_a_rank = sign.weight > Weight.CAUSE and has_died and self._several
        soon = len(since.steps) < _STEPS_IN_GRACE and not (self._over or since.started)
        if self._signs and not (misses_a_rank and soon) and self._went_on(at_end=False):
            self._forget()
        self._signs.append(sign)
        self._since = _Since()
        self._fatal = self._fatal or sign.fatal
        self._over = self._over or bool(patterns.LAST_WORD.search(sign.line))
        self._in_grace = self._in_grace or bool(patterns.BY_SCHEDULER.search(sign.line))

    def _forget(self) -> None:
        self._signs = []
        self._fatal = self._over = self._in_grace = False

    def _note_life(self, line: str) -> None:
        since = self._since
        if line.startswith(patterns.TRACKERS):
            pass
        elif bar := patterns.BAR.search(line):
            if patterns.NOT_TRAINING.search(line, 0, bar.start()):
                since.loading = True
            else:
                # A bar that is only drawn once more as it closes has not moved.
                if (before := since.bars.get(bar[2], bar[1])) != bar[1]:
                    since.steps |= {f"{before}/{bar[2]}", f"{bar[1]}/{bar[2]}"}
                    since.bar_steps += 1
                since.bars[bar[2]] = bar[1]
                since.started = since.started or (bar[1] == "0" and self._in_grace)
        elif patterns.FINISHED.search(line) or (
            patterns.SAYS_FINISHED.search(line) and not self._fatal
        ):
            since.finished = True
        elif patterns.PROGRESS.search(line):
            since.steps.add(line)
        elif not (line[0].isspace() or patterns.WINDING_DOWN.search(line)):
            since.plain += 1
            since.preamble += not since.steps
            since.logged += bool(patterns.LOGGED.search(line))
        since.started = since.started or bool(patterns.STARTED.search(line))
        since.loading = since.loading or bool(patterns.LOADING.search(line))

    def _went_on(self, *, at_end: bool) -> bool:
        """Return whether the signs so far were survived, or belong to an earlier attempt."""
        since, steps = self._since, len(self._since.steps)
        # Until its launcher has gone, the ranks beside one that failed go on starting up.
        alone = self._over or not self._several or at_end
        if alone and (since.started or (since.loading and (self._over or not self._several))):
            return True
        if self._in_grace:
            return steps >= (_STEPS if since.preamble > _PLAIN else _STEPS_IN_GRACE)
        if self._buffered and not self._several and not since.bar_steps:
            return steps >= _STEPS_BUFFERED or since.logged >= _LOGGED
        if steps >= _STEPS or (alone and (since.finished or since.logged >= _LOGGED)):
            return True
        if self._fatal:
            return False
        traced = any(each.traced for each in self._signs)
        return alone and (
            steps > 0 or since.plain >= (_PLAIN_AFTER_TRACEBACK if traced else _PLAIN)
        )


def _exception_sign(text: str) -> _Sign:
    if patterns.LOST_WORKER.search(text):  # its text goes on to guess at causes
        return _Sign("crash", Weight.EXIT, text, fatal=True, traced=True)
    for cause, weight, pattern in (*patterns.ERRORS, *patterns.ENDINGS):
        if pattern.search(text):
            return _Sign(cause, weight, text, fatal=True, traced=True)
    weight = Weight.EXIT if patterns.SECOND_HAND.search(text) else Weight.CAUSE
    return _Sign("exception", weight, text, fatal=True, traced=True)


def _line_sign(line: str) -> _Sign | None:
    """Return the sign of failure in a line outside any traceback."""
    if patterns.LOST_WORKER.search(line):
        return _Sign("crash", Weight.EXIT, line, fatal=True)
    for cause, weight, pattern in patterns.ENDINGS:
        if pattern.search(line):
            return _Sign(cause, weight, line, fatal=True)
    if (
        patterns.WARNING.search(line) or patterns.LOGGED.search(line)
    ) and "NCCL WARN Cuda failure" not in line:
        return None
    for cause, weight, pattern in patterns.ERRORS:
        if pattern.search(line):
            return _Sign(cause, weight, line, fatal=False)
    if states_exception(line) and not line.startswith("Error"):
        return _Sign("exception", Weight.SYMPTOM, line, fatal=False)
    return None


def _says_more(later: _Sign, earlier: _Sign) -> bool:
    if later.cause != "exception":
        return later.weight <= earlier.weight or earlier.cause == "exception"
    return earlier.cause == "exception" and later.weight <= earlier.weight


def _first_cause(signs: list[_Sign]) -> _Sign:
    first = min(signs, key=lambda each: each.weight)
    before, after = signs[: signs.index(first)], signs[signs.index(first) + 1 :]
    if first.cause in ("cancelled", "time_limit", "crash"):
        # What was killed only after it had failed or timed out did not die of that.
        for each in before:
            if patterns.COLLECTIVE_TIMEOUT.search(each.line):
                return each
        if first.cause == "cancelled" and "*** STEP" in first.line:
            failed = [each for each in before if each.fatal and each.cause != "cancelled"]
            first = min(failed, key=lambda each: each.weight, default=first)
    if first.cause in ("cancelled", "crash") or not first.fatal:
        # Whoever sent a signal says why only afterwards.
        for each in after:
            if each.fatal and each.cause in ("time_limit", "preempted", "host_memory"):
                return each
    if first.cause == "exception" and first.weight is Weight.EXIT:
        return next((each for each in after if each.cause == "crash"), first)
    if first.cause == "exception" and not first.fatal:
        return next((s for s in after if s.fatal and s.weight is Weight.CAUSE), first)
    same = (each for each in after if each.cause == first.cause and each.traced)
    return first if first.traced or first.fatal else next(same, first)


def _failure(sign: _Sign, *, certain: bool) -> Failure:
    keyboard = sign.cause == "cancelled" and bool(patterns.KEYBOARD.search(sign.line))
    second_hand = sign.weight is Weight.EXIT
    return Failure(
        sign.cause,
        quote(_GLUED_BAR.sub("", sign.line)),
        keyboard,
        certain,
        second_hand,
        sign.place and quote(sign.place),
        by_scheduler=bool(patterns.BY_SCHEDULER.search(sign.line)),
    )
