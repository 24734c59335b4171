"""Names and checks the URLs of destinations. It loads no YAML, so that a job starts sooner."""

import re
from collections.abc import Collection, Sequence

from watcher.config.errors import ConfigError, Problem
from watcher.model.secret import Secret
from watcher.settings import Destination


def destinations_for(urls: Sequence[str]) -> tuple[Destination, ...]:
    """Return a destination for each URL of `--notify`, unchecked."""
    destinations: dict[str, Destination] = {}
    for url in dict.fromkeys(url.strip() for url in urls):
        name = name_for(url, destinations)
        destinations[name] = Destination(name=name, url=Secret(url))
    return tuple(destinations.values())


def check_urls(urls: Sequence[str]) -> None:
    """Raise ConfigError for the URLs of `--notify` that cannot be used. This loads Apprise."""
    problems = [
        Problem(None, f"{each.name}: {problem}")
        for each in destinations_for(urls)
        if (problem := notify_url_problem(each.url.reveal()))
    ]
    if problems:
        raise ConfigError("--notify", problems)


def name_for(typed: str, taken: Collection[str]) -> str:
    """Name a destination by its scheme or its variable, so that no secret is needed."""
    match = re.match(
        r"https://hooks\.(slack)[.-]|([a-z][a-z0-9]{1,19})://|\$\{(\w+)\}", typed, re.I
    )
    return unused_name(match[match.lastindex or 0].lower() if match else "notify", taken)


def unused_name(stem: str, taken: Collection[str]) -> str:
    names = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def notify_url_problem(url: str) -> str | None:
    from watcher.delivery.apprise_url import url_problem  # only where something will be sent

    return url_problem(url)
