"""Each watched path, with the top-level rules and actions merged in and every name checked."""

import os
import re
from collections.abc import Collection
from typing import TypeVar

from msgspec import Struct, structs

from watcher.config.convert import Converter, Where
from watcher.config.endpoints import ALERTMANAGER
from watcher.config.errors import quoted, suggestion
from watcher.config.paths import absolute, watch_pattern
from watcher.config.shape import CommandEntry, ConfigFile, Policy, WatchEntry
from watcher.model.incident import OWN_RULE_NAMES
from watcher.rules import finished, non_finite
from watcher.rules.catalog import BY_NAME, CATALOG
from watcher.settings import Command, Destination, RunLayout, Watch

S = TypeVar("S", bound=Struct)

_RESERVED = (
    *OWN_RULE_NAMES,
    *(name for s in CATALOG for name in (s.name, *s.keys, *s.minor_keys)),
)
_RULE_NAME = re.compile(r"\w[\w.-]{0,63}")


class Watches:
    def __init__(
        self,
        converter: Converter,
        base: str,
        top: ConfigFile,
        destinations: Collection[Destination],
    ) -> None:
        self._converter = converter
        self._report = converter.report
        self._base = base
        self._top = top
        self._routes = {each.name: [each.name] for each in destinations}
        if servers := [each.name for each in destinations if each.alertmanager]:
            self._routes.setdefault(ALERTMANAGER, []).extend(servers)  # a cluster is one choice

    def build(self) -> tuple[Watch, ...]:
        shared = self._check_custom_rules(self._top, (), {})
        anywhere = [rule.name for entry in self._top.watch for rule in entry.custom_rules]
        self._check_actions(self._top, (), [*shared, *anywhere])
        watches: dict[str, Watch] = {}
        for index, entry in enumerate(self._top.watch):
            where = ("watch", index)
            self._check_actions(entry, where, self._check_custom_rules(entry, where, shared))
            watch = self._watch(entry, where)
            if entry.path and watches.setdefault(watch.path, watch) != watch:
                self._report(where, "this path is listed above with other settings; keep one entry")
        return tuple(watches.values())

    def _watch(self, entry: WatchEntry, where: Where) -> Watch:
        def giver(key: str) -> Policy:
            return entry if (*where, key) in self._converter.nodes else self._top

        if entry.path.startswith("~") and os.path.expanduser(entry.path) == entry.path:
            self._report((*where, "path"), "`~` names no user here; write ~/NAME or a full path")
        stop = giver("stop").stop
        custom_rules = self._top.custom_rules + entry.custom_rules
        rules = self._merge(self._top.rules, entry.rules, (*where, "rules"))
        return Watch(
            path=watch_pattern(entry.path, self._base),
            notify=None if entry.notify is None else self._route(entry.notify, (*where, "notify")),
            rules=rules,
            custom_rules=custom_rules,
            keep_last_good=giver("keep_last_good").keep_last_good,
            stop=(non_finite.RULE.name,) if stop is True else stop or (),
            command=tuple(self._command(command) for command in giver("command").command),
            layout=self._layout(entry, where),
        )

    def _layout(self, entry: WatchEntry, where: Where) -> RunLayout:
        for index, glob in enumerate(entry.logs):
            if os.path.isabs(glob) or ".." in glob.split("/") or not glob.strip():
                fix = "write a glob inside a run, such as metrics.jsonl or logs/*.csv"
                self._report((*where, "logs", index), fix)
        if entry.checkpoints is not None and entry.checkpoints.count("{step}") != 1:
            fix = 'put {step} once where the name has its step, as in "step_{step}"'
            self._report((*where, "checkpoints"), fix)
        job_logs = tuple(map(os.path.expanduser, entry.job_logs))
        return RunLayout(
            logs=entry.logs,
            checkpoints=entry.checkpoints,
            keys=tuple(entry.keys.items()),
            job_logs=job_logs,
        )

    def _merge(self, base: S, over: S, where: Where) -> S:
        changes = {}
        for name in base.__struct_fields__:
            # Settings for a rule switch it on for this path, even if it is off at the top.
            if (*where, name) in self._converter.nodes or name == "enabled":
                old, new = getattr(base, name), getattr(over, name)
                if isinstance(new, Struct):
                    new = self._merge(old, new, (*where, name))
                changes[name] = old | new if isinstance(new, dict) else new
        return structs.replace(base, **changes)

    def _route(self, names: tuple[str, ...], where: Where) -> tuple[str, ...]:
        self._check_names(names, self._routes, where, "destination")
        return tuple(dict.fromkeys(each for name in names for each in self._routes.get(name, ())))

    def _command(self, entry: CommandEntry) -> Command:
        program = [absolute(name, self._base) if "/" in name else name for name in entry.run[:1]]
        return Command(
            run=(*program, *entry.run[1:]),
            rules=entry.rules,
            timeout=entry.timeout,
            causes=entry.causes,
            max_attempts=entry.max_attempts,
        )

    def _check_custom_rules(
        self, policy: Policy, where: Where, inherited: dict[str, int]
    ) -> dict[str, int]:
        """Check the rules, and return the line of every one that applies here, by name."""
        lines = dict(inherited)
        for index, rule in enumerate(policy.custom_rules):
            at = (*where, "custom_rules", index)
            if not _RULE_NAME.fullmatch(rule.name):
                self._report((*at, "name"), "use letters, digits and _ only, as in kl_too_high")
            elif rule.name.lower() in _RESERVED:
                self._report((*at, "name"), f"`{rule.name}` is built in; choose another name")
            elif first := lines.get(rule.name):
                self._report((*at, "name"), f"already used on line {first}; choose another name")
            else:
                lines[rule.name] = self._converter.line(at)
            if problem := _condition_problem(rule.when):
                if self._converter.typed((*at, "when")).strip() != rule.when:
                    problem = "is not a valid condition once its variables are filled in"
                self._report((*at, "when"), problem)
        return lines

    def _check_actions(self, policy: Policy, where: Where, custom: Collection[str]) -> None:
        known = [*BY_NAME, *filter(_RULE_NAME.fullmatch, custom)]
        if isinstance(policy.stop, tuple):
            faults = [name for name in known if name != finished.RULE.name]
            self._check_names(policy.stop, faults, (*where, "stop"), "rule to stop on")
        for index, entry in enumerate(policy.command):
            at = (*where, "command", index)
            self._check_names(entry.rules, known, (*at, "rules"), "rule")
            typed = self._converter.typed((*at, "run", 0))
            if not typed.strip():
                self._report((*at, "run", 0), "the program's name is empty; fill it in")
            elif len(typed.split()) > 1 and not os.path.isfile(self._command(entry).run[0]):
                fix = "list the program and each argument, as in [scancel, '1234']"
                self._report((*at, "run", 0), f"there is no shell to split this text; {fix}")

    def _check_names(
        self, names: tuple[str, ...], known: Collection[str], where: Where, what: str
    ) -> None:
        for index, name in enumerate(names):
            if name not in known:
                at = (*where, index)
                fix = suggestion(name, known)
                if what == "destination" and ("://" in name or not known):
                    fix = "name it under the top-level `notify`, and use that name here"
                self._report(at, f"{quoted(self._converter.typed(at))} is not a {what}; {fix}")


def _condition_problem(text: str) -> str | None:
    from watcher.rules.expression import ExpressionError, compile_condition  # only if one is used

    if "://" in text:  # a misplaced URL, which the compiler's message would repeat
        return 'expected a condition, such as "kl > 10"'
    try:
        compile_condition(text)
    except ExpressionError as error:
        return str(error)
    return None
