"""Makes one line of a job's output fit to be sent, by masking what has the shape of a secret."""

import re

from watcher.model.text import printable

_LONGEST = 300
_END_KEPT = 80  # launchers put the exit code after the whole command line
_MASK = "***"

# A value beside a name that says it is secret. The first group stays.
_SECRET_NAME = (
    r"(?:(?<![a-z])(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)token|(?:auth|access|hub|api)token|secret"
    r"|passw(?:or)?d|passphrase|(?<![a-z])(?<! )(?:pass|sig)|(?<![a-z])(?:pwd|auth)"
    r"|credentials?|signature|cookie"
    r"|authorization|(?:api|access|secret|private|account|wandb|license)[ _-]?key(?:[_-]?id)?"
    r"|(?<=[_?&-])key|(?-i:(?<=[A-Z])TOKEN))"
)
_VALUE = r"""(?:(?<=")[^"]+|(?<=')[^']+|[^\s'",&]+)"""
_NAMED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/]+(?=@)",
        r"(\b(?:bearer|basic) +)(?=\S*[\d=_.-]|\S{16})[\w.~+/=-]{6,}",
        rf"""({_SECRET_NAME}['"]? *[=:] *['"]?)(?!bearer |basic |[ '"<]){_VALUE}""",
        rf"""(--[\w-]{{0,30}}?{_SECRET_NAME}['",]* +['"]?){_VALUE}""",
        r"(\w -p ?)(?![\s/.~-]|\d+\b)[^\s'\"]+",  # in a command that nothing marks as one
        r"""( (?:-u|--user)[ =][^\s:]+:)[^\s'"]+""",
        rf"""({_SECRET_NAME} +(?:is +|provided: +)?['"]?)(?=[^\s'"]*\d)[^\s'",]{{6,}}""",
    )
]

# `requests` gives a URL's path apart from its host.
_URL = re.compile(
    r"""(?:\b(?P<scheme>[a-z][a-z0-9+]{0,20})://[^\s/?#'"<>]*|\burl[:=] ?['"]?(?=/)"""
    r"""|(?<![\w/.-])(?:[a-z0-9-]{1,40}\.){1,4}(?:com|org|net|io|app|ai|cn|sh)(?=/))"""
    r"""(?P<rest>[^\s'"<>]*?)(?=[.,;:)\]]{0,4}(?:[\s'"<>]|$))""",
    re.IGNORECASE,
)
# Under any other scheme, as in a notifier's URL, even the host can be a token.
_WEB = ("", "http", "https", "ws", "wss")
_PLACES = ("file", "s3", "s3a", "gs", "gcs", "az", "hdfs", "hf", "tcp", "env", "sqlite")
_DOCUMENT = re.compile(r"(?:/[\w.-]+)+\.(?:html?|md|json|py|txt|csv|bin|pt|safetensors|zip|gz)")

# How Python, launchers, shells and argparse quote a command. The group is its words.
_COMMANDS = [
    re.compile(pattern)
    for pattern in (
        r"""[Cc]ommand (['"`\[].+?)(?= returned non| died with| timed out| failed| exited|$)""",
        r"(\['.*'\])(?= exits with)",
        r"(?:Killed|Terminated|Hangup|Aborted|[Ff]ault|dumped\)|Bus error|instruction) {2,}(.+)",
        r"(?:^zsh: [a-z ]+? {2}|dumped\) |cmdline: |\b(?:cmd|command) ?[=:] )(.+)",
        r"(?i)(?:command failed|(?:failed to|could not|cannot) (?:run|execute)): (.+)",
        r"unrecognized (arguments: .+)",
    )
]
_COMMAND_WORD = re.compile(r"""[^\s'"`,\[\]()]+""")
_HARMLESS_WORD = re.compile(r"--[a-z][\w-]*|-\w|\.{0,2}(?:/[\w.-]+)+/?|[\w./-]+\.(?:py|sh|ya?ml)")
_OPTION = re.compile(r"--[a-z][\w-]*=|-\w|\w+=")

_BASE64 = re.compile(r"(?<![\w+/-])[\w+/-]{30,}={0,2}(?![\w+/-])", re.ASCII)
_LONG_NAME = re.compile(r"[\w+-]{16,}", re.ASCII)
_UNBROKEN = re.compile(r"(?<![A-Za-z0-9])(?!0x|\d+(?![A-Za-z0-9]))[A-Za-z0-9]{16,}")
# A run's name or a cache's hash looks random, but without it the error is of no use.
_ABOUT_A_FILE = re.compile(r"^[^']{0,80}\[Errno \d+\] [A-Za-z ]+: '\.{0,2}/[^'\s]*'$")
_CPP_SYMBOL = re.compile(r"ZN?K?\d+(?:c10|at|torch|caffe2|flash)")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z][a-z]{2,}|[a-z]{3,}")
_UNSPEAKABLE = re.compile(r"^[^aeiouy]*$|[^aeiouy]{4}|q[^uw]|[jvxz][^aeiouypt]|(.)\1\1", re.I)


def quote(line: str) -> str:
    """Return the line with its secrets masked, cut to a length that suits a message."""
    line = " ".join(mask(line).split())  # before cutting, which could part a secret from its name
    if len(line) > _LONGEST:
        line = f"{line[: _LONGEST - _END_KEPT]} … {line[-_END_KEPT:]}"
    return printable(line)


def mask(line: str) -> str:
    """Mask named secrets, a command's arguments, a URL's path, and long random strings."""
    for command in _COMMANDS:
        line = command.sub(_without_arguments, line)
    line = " ".join(line.split())
    for named in _NAMED:
        line = named.sub(rf"\1{_MASK}", line)
    line = _URL.sub(_without_path, line)
    if _ABOUT_A_FILE.search(line):
        return line
    line = _BASE64.sub(lambda found: _MASK if _is_base64(found[0]) else found[0], line)
    return _LONG_NAME.sub(lambda found: _MASK if _holds_random(found[0]) else found[0], line)


def _without_arguments(found: re.Match[str]) -> str:
    """Keep the program, its script, its options' names and paths."""
    has_program = False

    def masked(word: re.Match[str]) -> str:
        nonlocal has_program
        option = _OPTION.match(word[0])
        is_program, has_program = not (has_program or option), has_program or not option
        if is_program or _HARMLESS_WORD.fullmatch(word[0]):
            return word[0]
        return (option[0] if option else "") + _MASK

    return found.string[found.start() : found.start(1)] + _COMMAND_WORD.sub(masked, found[1])


def _without_path(found: re.Match[str]) -> str:
    """Keep the host, and a path that names a document. A webhook's path is its password."""
    scheme, rest = (found["scheme"] or "").lower(), found["rest"]
    if scheme not in (*_WEB, *_PLACES):
        return f"{scheme}://{_MASK}"
    path, has_query, _ = rest.partition("?")
    if scheme in _WEB and path.strip("/") and not _DOCUMENT.fullmatch(path.partition("#")[0]):
        path, has_query = f"/{_MASK}", ""
    return found[0].removesuffix(rest) + path + (f"?{_MASK}" if has_query else "")


def _holds_random(name: str) -> bool:
    return bool(_UUID.search(name)) or any(map(_is_random, _UNBROKEN.findall(name)))


def _is_base64(text: str) -> bool:
    """Tell a key that holds a few slashes or dashes from a path, or from a run's name."""
    is_mixed = not (text.islower() or text.isupper())
    has_few_breaks = sum(map(text.count, "/_-")) <= len(text) / 7
    return is_mixed and has_few_breaks and _share_of_words(text) < 0.45


def _is_random(text: str) -> bool:
    """Tell a long run of letters and digits from a name in code, which is made of words."""
    if text.endswith(("Error", "Exception")) or _CPP_SYMBOL.match(text):
        return False
    if text.islower() or text.isupper():
        letters = text.rstrip("0123456789")
        return not letters.isalpha() or bool(_UNSPEAKABLE.search(letters))
    return _share_of_words(text) < (0.6 if len(text) < 30 else 0.8)


def _share_of_words(text: str) -> float:
    words = [each for each in _WORD.findall(text) if not _UNSPEAKABLE.search(each)]
    return sum(map(len, words)) / len(text)
