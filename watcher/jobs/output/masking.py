"""Makes one line of a job's output fit to be sent. Real logs hold API keys."""

import re

from watcher.model.text import printable

_LONGEST = 300
_END_KEPT = 80  # launchers put the exit code after the whole command line
_MASK = "***"
_SECRET_NAME = (
    r"(?:(?<![a-z])(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)token|(?:auth|access|hub|api)token|secret"
    r"|passw(?:or)?d|passphrase|(?<![a-z])(?<! )(?:pass|sig)|(?<![a-z])(?:pwd|auth)"
    r"|credentials?|signature|cookie"
    r"|authorization|(?:api|access|secret|private|account|wandb|license)[ _-]?key(?:[_-]?id)?"
    r"|(?<=[_?&-])key)"
)
_VALUE = r"""(?:(?<=")[^"]+|(?<=')[^']+|[^\s'",&]+)"""
# Each pattern's first group stays, and the rest of its match is masked.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/]+(?=@)",
        r"(hooks\.slack\.com/|/webhooks?/)\S+",
        r"(\b(?:bearer|basic) +)(?=\S*[\d=_.-]|\S{16})[\w.~+/=-]{6,}",
        rf"""({_SECRET_NAME}['"]? *[=:] *['"]?)(?!bearer |basic |[ '"<]){_VALUE}""",
        rf"""(--[\w-]{{0,30}}?{_SECRET_NAME}['",]* +['"]?){_VALUE}""",
        rf"""({_SECRET_NAME} +(?:is +|provided: +)?['"]?)(?=[^\s'"]*\d)[^\s'",]{{6,}}""",
        r"()\b(?:hf_(?=[a-z0-9]{16})|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v\d_)[\w-]{12,}",
        r"()\b(?-i:(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,})",
        r"()(?<![a-z0-9])(?=[a-z]*\d)[a-z0-9]{32,}",
    )
]


def quote(line: str) -> str:
    line = " ".join(line.split())
    for secret in _SECRETS:  # before cutting, which could part a secret from its name
        line = secret.sub(rf"\1{_MASK}", line)
    if len(line) > _LONGEST:
        line = f"{line[: _LONGEST - _END_KEPT]} … {line[-_END_KEPT:]}"
    return printable(line)
