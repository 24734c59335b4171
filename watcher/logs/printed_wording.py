"""Rewords printed text into the one form that the line reader knows: a name, then its number."""

import re

NUMBER = "\0"  # stands for each number while a line is reworded

# Each English word is padded to the length of the bytes that it replaces, so no offset moves.
_CHINESE = [
    (word.encode(), english.center(len(word.encode())).encode())
    for word, english in {
        "训练次数": "step",
        "损失": "loss",
        "損失": "loss",
        "训练": "train ",
        "验证": "val",
        "测试": "test",
        "迭代": "iter",
        "轮次": " epoch",
        "学习率": "lr",
        "准确率": " accuracy",
    }.items()
]
_FIRST_BYTES = {word[0] for word, _ in _CHINESE}
_COUNT = r"(?:steps?|iters?|iterations?|epochs?|batch(?:es)?|updates?)"
_EVAL = r"(?:val|valid|validation|eval|test|dev)"
_REWORDINGS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        # after 100 training steps
        (rf"\b(after|at) \0 (?:training |mini-?)?({_COUNT})\b", "\\1 \\2 \0"),
        # 3rd epoch; 3epoch:train:1-10batch
        (rf"(\0-)?\0(?:(?:st|nd|rd|th) )?({_COUNT})\b(?![/\s]*\0)", "\\1, \\2 \0 "),
        # Training loss (for one batch) at step 100: 0.5
        (
            r"\b((?:[a-z]{1,12} ){0,2}\w{0,20}(?:loss|cost|accuracy))(?: \([a-z ]*\))?"
            rf" (?:(?:at|after|for|of|in|on|@) )?(?:the |mini-?)?({_COUNT}[\s#]*\0(?:\s*/\s*\0)?)"
            r"\s*(?:[:=]|is|was)",
            r"\2, \1:",
        ),
        (rf"(loss[^\w\0]+\0) at ({_COUNT})", r"\1, \2"),
        # train/val loss: 0.5/0.6; Loss (train/val): 0.5 / 0.6; loss/acc: 0.5/0.9
        (rf"\btrain/({_EVAL}) loss[^\w\0]+\0 ?/ ?", "train loss \0, \\1 loss "),
        (rf"\bloss[^\w\0]+train/({_EVAL})[^\w\0]+\0 ?/ ?", "train loss \0, \\1 loss "),
        (r"loss/(acc\w*)[^\w\0]+\0 ?/ ?", "loss \0, \\1 "),
        # Loss: train 0.5, val 0.6
        (rf"(\bloss[^\w\0]+train[^\w\0]+\0[ ,;|]+{_EVAL})(?=[ :=]+\0)", r"\1 loss"),
        # ('step', 3, 'loss', 0.5); step,3,loss,0.5
        (r"(?<=[a-z])(?:', |,)(?=-?\0)", ": "),
        (r"(?<=loss)\s*(?:[-=]+>|-+ )", ": "),
        # A bare `print(loss)`, in which only torch's name for the operation tells.
        (r"^([\s\0]*)(?=tensor\(-?\0[^)]*grad_fn=<\w*Loss)", r"\1 loss "),
    ]
]


def in_english(data: bytes) -> bytes:
    """Replace the Chinese words for a loss, a step and the like."""
    if any(first in data for first in _FIRST_BYTES):
        for word, english in _CHINESE:
            data = data.replace(word, english)
    return data


def reworded(line: str) -> str:
    """Return the line with each name before its number. The numbers keep their order."""
    for pattern, replacement in _REWORDINGS:
        line = pattern.sub(replacement, line)
    return line
