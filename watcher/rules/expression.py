"""Conditions of custom rules: from the user's text to checked trees that simpleeval runs."""

import ast
import keyword
import math
import operator
import re
from collections.abc import Callable, Container, Iterable, Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from msgspec import Struct

from watcher.model.text import printable

MAX_LENGTH, MAX_DEPTH, MAX_WINDOW, MAX_SLASHES = 1000, 30, 1000, 8
STEP = "step"

WINDOWS: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda values: sum(values) / len(values),
    "min": min,
    "max": max,
    "change": lambda values: values[-1] - values[0],
}
_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "abs": abs,
    "isnan": math.isnan,
    "isfinite": math.isfinite,
}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # unlike `**`, never complex and never slow
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CALLABLE = [*WINDOWS, *_FUNCTIONS]
_QUOTE_HINT = "put a key with unusual characters in backticks, as in `eval_rouge-1` < 0.2"
_SYNTAX_HINTS = {
    r"&&|\|\||!(?!=)|\b(AND|OR|NOT)\b": "join tests with and, or, not",
    r"(?<![<>=!])=(?!=)": "compare with ==, !=, <, <=, > or >=",
    r"\d\s*%|\d[kKMG]|\d [KMGT]i?B": "write plain numbers, such as 0.9 or 1e6",
}

_NUMBER = r"\d[\d_]*\.?\d*(?:[eE][-+]?\d+)?(?![\w@])"
_CALL = rf"(?:{'|'.join(_CALLABLE)})\s*\("
_UNIT = r" ?\((?i:[kmgt]i?b|bytes|m?s|sec|%|\w+/(?:s|sec|it|iter|step))\)"
_KEY = re.compile(
    rf"`(?P<quoted>[^`]+)`|(?<![\w.])(?!{_CALL}|(?:{'|'.join(keyword.kwlist)})(?![\w/@]))"
    rf"(?P<bare>[^\W\d][\w@]*+(?:/(?!{_CALL}|{_NUMBER})[\w@]++)*+(?:{_UNIT})?)"
)
_SLASH = re.compile(r"/(?![^(]*\))")  # not the one in a unit such as (iter/s)


class ExpressionError(ValueError):
    """What is wrong with a condition, in words for the person who wrote it."""


class Formula(Struct, frozen=True):
    tree: ast.expr
    reads: frozenset[str]  # the keys and window labels that the tree names
    paced_by: frozenset[str]  # worked out anew once each of these keys has been logged again


class Window(Struct, frozen=True):
    label: str  # as in `mean(reward, 20)`; other formulas read it under this name
    function: str
    size: int
    of: Formula


class Condition(Struct, frozen=True):
    text: str
    keys: tuple[str, ...]  # in the order written, without `step`
    spellings: frozenset[str]  # every logged name that could matter, however slashes are read
    windows: tuple[Window, ...]  # inner ones first
    alternatives: tuple[Formula, ...]  # the sides of the outermost `or`
    shown: tuple[str, ...]  # the keys and window labels that a message quotes

    def given(self, logged: Container[str]) -> "Condition":
        """This condition, with `a/b` a division where a and b are logged and `a/b` is not."""
        return _compile(self.text, frozenset(name for name in self.spellings if name in logged))


def compile_condition(text: str) -> Condition:
    """Raises `ExpressionError` for anything that could not be judged."""
    return _compile(text, frozenset())


def calculator(readings: dict[str, float]) -> Callable[[Formula], float | None]:
    """Works formulas out from the readings as they then are. `None` is unknown."""
    from simpleeval import SimpleEval

    run = SimpleEval(operators=_OPERATORS, functions=_FUNCTIONS, names=readings).eval
    known = readings.keys()

    def calculate(formula: Formula) -> float | None:
        try:
            return run("", formula.tree) if known >= formula.reads else None
        except (ArithmeticError, ValueError):  # division by zero, overflow, root of a negative
            return None

    return calculate


def is_eval(key: str) -> bool:
    return key.startswith(("eval_", "eval/"))


@lru_cache(maxsize=1024)
def _compile(text: str, logged: frozenset[str]) -> Condition:
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"the condition is too long: at most {MAX_LENGTH} characters")
    compiler = _Compiler(logged)
    tree = _parse(_KEY.sub(compiler.stand_in, " ".join(text.splitlines())).strip())
    tree = compiler.checked(tree, depth=0)
    if not compiler.names:
        raise ExpressionError("the condition names no logged key; write one such as kl > 10")
    _require_test(tree)
    return Condition(
        text=text,
        keys=tuple(dict.fromkeys(name for name in compiler.names.values() if name != STEP)),
        spellings=frozenset(compiler.spellings - {STEP}),
        windows=tuple(compiler.windows.values()),
        alternatives=tuple(map(compiler.formula, _alternatives(tree))),
        shown=tuple(dict.fromkeys(name for name in _names(tree) if name != STEP)),
    )


def _parse(source: str) -> ast.expr:
    if not source:
        raise ExpressionError("the condition is empty; write one such as kl > 10")
    if odd := re.search(r"[`'\"#\\]", source):
        raise ExpressionError(f"unexpected {odd[0]} in the condition; {_QUOTE_HINT}")
    try:
        # Spaces keep Python from printing warnings about forms such as `1and`.
        return ast.parse(
            re.sub(r"(?<=\d)(?=and|or|i[fns]|else|for|not)", " ", source), "", "eval"
        ).body
    except (RecursionError, MemoryError):
        raise ExpressionError("the condition is nested too deeply") from None
    except (SyntaxError, ValueError) as error:
        hints = [hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, source)]
        problem = re.split(r"[.;] ", error.msg)[0] if isinstance(error, SyntaxError) else "bad text"
        hint = hints[0] if hints else f"write it like kl > 10, and {_QUOTE_HINT}"
        raise ExpressionError(f"cannot read the condition ({printable(problem)}); {hint}") from None


class _Compiler:
    """Keys are not Python names, so each is swapped for a stand-in while the text is parsed."""

    def __init__(self, logged: frozenset[str]) -> None:
        self.logged = logged | {STEP}
        self.names: dict[str, str] = {}  # stand-in: key
        self.spellings: set[str] = set()
        self.windows: dict[str, Window] = {}

    def stand_in(self, match: re.Match[str]) -> str:
        name = match["quoted"] or match["bare"]
        if match["bare"] and name.lower() in ("nan", "inf", "infinity"):
            raise ExpressionError(f"test for {name} with isnan(key) or not isfinite(key)")
        if match["bare"] in ("AND", "OR", "NOT"):
            raise ExpressionError(f"write {name.lower()} in lower case")
        parts = [name] if match["quoted"] else _SLASH.split(name)
        if len(parts) > MAX_SLASHES + 1:
            raise ExpressionError(f"{name} has too many slashes; put the keys in backticks")
        ends = range(len(parts) + 1)
        self.spellings.update("/".join(parts[start:end]) for end in ends for start in range(end))
        stand_ins = []
        for key in self._as_logged(parts) or [name]:
            stand_ins.append(f"_{len(self.names)}_")
            self.names[stand_ins[-1]] = key
        return f" {' / '.join(stand_ins)} "

    def _as_logged(self, parts: list[str]) -> list[str] | None:
        """The logged keys, longest first, that slashes join into this name."""
        for cut in range(len(parts), 0, -1):
            if (head := "/".join(parts[:cut])) in self.logged:
                rest = self._as_logged(parts[cut:]) if parts[cut:] else []
                if rest is not None:
                    return [head, *rest]
        return None

    def checked(self, node: ast.expr, depth: int) -> ast.expr:
        """A copy made of allowed parts only, with keys and windows under their own names."""
        if depth > MAX_DEPTH:
            raise ExpressionError("the condition is nested too deeply")

        def inner(child: ast.expr) -> ast.expr:
            return self.checked(child, depth + 1)

        match node:
            case ast.Name(name) if name in self.names:
                return ast.Name(self.names[name])
            case ast.Constant(int() | float() as value) if abs(value) < 1e308:
                return ast.Constant(float(value))
            case ast.BoolOp(op, values):
                return ast.BoolOp(op, [inner(value) for value in values])
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return ast.UnaryOp(op, inner(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return ast.BinOp(inner(left), op, inner(right))
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                return ast.Compare(inner(left), ops, [inner(other) for other in others])
            case ast.Call(ast.Name(name), args, keywords):
                return self._call(self.names.get(name, name), args, bool(keywords), inner)
            case ast.Attribute() | ast.Call(ast.Attribute()):
                raise ExpressionError(f"attribute access with a dot is not allowed; {_QUOTE_HINT}")
        written = re.sub(r"_\d+_", lambda m: self.names.get(m[0], m[0]), _brief(node))
        raise ExpressionError(
            f"{printable(written)} is not allowed; use keys, numbers, + - * / % **, comparisons,"
            f" and, or, not, and the functions {', '.join(_CALLABLE)}"
        )

    def _call(
        self, name: str, args: list[ast.expr], named: bool, inner: Callable[[ast.expr], ast.expr]
    ) -> ast.expr:
        if name in _FUNCTIONS:
            if len(args) != 1 or named:
                raise ExpressionError(f"{name} takes one value, as in {name}(loss)")
            return ast.Call(ast.Name(name), [inner(args[0])], [])
        if name not in WINDOWS:
            close = get_close_matches(name.lower(), _CALLABLE, 1)
            hint = f"did you mean {close[0]}?" if close else f"use {', '.join(_CALLABLE)}"
            raise ExpressionError(
                f"unknown function {printable(name)}: {hint}"
                " (a key with brackets in its name goes in backticks)"
            )
        match args:
            case [value, ast.Constant(int(size))] if not named:
                least = 2 if name == "change" else 1
                if not least <= size <= MAX_WINDOW:
                    raise ExpressionError(f"the window of {name} is {least} to {MAX_WINDOW} rows")
                of = self.formula(inner(value))
                if not of.reads:
                    raise ExpressionError(f"{name} needs a logged key, as in {name}(reward, 20)")
                label = f"{name}({ast.unparse(of.tree)}, {size})"
                self.windows[label] = Window(label, name, size, of)
                return ast.Name(label)
        raise ExpressionError(
            f"{name} takes a key and a window of a whole number of rows, as in {name}(reward, 20)"
        )

    def formula(self, tree: ast.expr) -> Formula:
        reads = frozenset(_names(tree))
        keys: set[str] = set()
        for name in reads - {STEP}:
            keys |= self.windows[name].of.paced_by if name in self.windows else {name}
        # An evaluation is set against the training rows before it, never against later ones.
        return Formula(tree, reads, frozenset(filter(is_eval, keys)) or frozenset(keys))


def _brief(node: ast.expr) -> str:
    try:
        return ast.unparse(node)[:60]
    except RecursionError:
        return "such deep nesting"


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
        yield from _names(child)


def _alternatives(node: ast.expr) -> Iterable[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):
        return [side for value in node.values for side in _alternatives(value)]
    return [node]


def _require_test(node: ast.expr) -> None:
    match node:
        case ast.BoolOp(_, values):
            for value in values:
                _require_test(value)
        case ast.UnaryOp(ast.Not(), operand):
            _require_test(operand)
        case ast.Compare() | ast.Call(ast.Name("isnan" | "isfinite")):
            pass
        case _:
            written = printable(_brief(node))
            raise ExpressionError(f"{written} is a number, not a test; compare it: {written} > 10")
