"""Destinations, the heartbeat and the status page: the settings that hold secrets."""

import ipaddress
import os
import re
from urllib.parse import urlsplit

from watcher.config.convert import Converter, Where
from watcher.config.paths import absolute
from watcher.config.shape import ConfigFile, HeartbeatEntry, HttpEntry, UrlEntry
from watcher.config.urls import name_for, notify_url_problem, unused_name
from watcher.model.secret import Secret
from watcher.settings import Destination, Heartbeat, Http

ALERTMANAGER = "alertmanager"
MAX_DESTINATIONS = 200
_MAX_SECRET_BYTES = 16 * 1024
_NAME = re.compile(r"\w[\w .-]{0,63}")
_LISTEN = re.compile(
    r"(?:(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})", re.ASCII
)


class Endpoints:
    def __init__(self, converter: Converter, base: str) -> None:
        self._converter = converter
        self._report = converter.report
        self._base = base

    def destinations(self, file: ConfigFile) -> tuple[Destination, ...]:
        found: dict[str, Destination] = {}
        if len(file.notify) + len(file.alertmanager) > MAX_DESTINATIONS:
            where: Where = ("notify" if file.notify else ALERTMANAGER,)
            self._report(where, f"more than {MAX_DESTINATIONS} destinations; use fewer")
            return ()
        entries = file.notify.items() if isinstance(file.notify, dict) else enumerate(file.notify)
        for key, entry in entries:
            where = ("notify", key)
            if not isinstance(key, str):
                name = name_for(self._converter.typed((*where, "url")), found)
            elif _NAME.fullmatch(key):
                name = key
            else:
                self._report(where, "a destination needs a short plain name, as in `team: URL`")
                continue
            url = self._url(entry, where)
            if url.reveal() and self._converter.secrets:
                problem = notify_url_problem(url.reveal())
                if problem:
                    self._report(where, problem)
            found[name] = Destination(name=name, url=url, min_severity=entry.min_severity)
        for index, entry in enumerate(file.alertmanager):
            name = unused_name(ALERTMANAGER, found)
            url = self._web_url(entry, (ALERTMANAGER, index))
            found[name] = Destination(
                name=name, url=url, min_severity=entry.min_severity, alertmanager=True
            )
        return tuple(found.values())

    def heartbeat(self, entry: HeartbeatEntry) -> Heartbeat:
        return Heartbeat(url=self._web_url(entry, ("heartbeat",)), every=entry.every)

    def http(self, entry: HttpEntry) -> Http | None:
        token = self._secret(entry.token, entry.token_file, ("http",), "token")
        for index, name in enumerate(entry.allowed_hosts):
            if not re.fullmatch(r"[\w.:\[\]-]+", name):
                fix = "write a bare host name, such as watcher.example.org"
                self._report(("http", "allowed_hosts", index), fix)
        match = _LISTEN.fullmatch(entry.listen)
        if not match or int(match["port"]) > 65535:
            self._report(("http", "listen"), 'write HOST:PORT, such as "127.0.0.1:9477"')
            return None
        host = match["v6"] or match["host"] or ("0.0.0.0" if match["host"] == "" else "127.0.0.1")
        if token is None and not _is_loopback(host) and not self._has_failed(("http",), "token"):
            fix = "set `token` or `token_file`, or listen on 127.0.0.1"
            self._report(("http", "listen"), f"other machines can reach this address; {fix}")
        if entry.url and not _is_web_url(entry.url):
            self._report(
                ("http", "url"), "not a web address; write https://HOST or http://HOST:PORT"
            )
        port = int(match["port"])
        return Http(
            host=host, port=port, token=token, allowed_hosts=entry.allowed_hosts, url=entry.url
        )

    def _web_url(self, entry: UrlEntry, where: Where) -> Secret:
        url = self._url(entry, where)
        if url.reveal() and not _is_web_url(url.reveal()):
            self._report(where, "not a web address; write http://HOST:PORT or https://HOST/PATH")
        return url

    def _url(self, entry: UrlEntry, where: Where) -> Secret:
        url = self._secret(entry.url, entry.url_file, where, "url")
        if url is None and not self._has_failed(where, "url"):
            self._report(where, "has no address; give `url` or `url_file`")
        return url or Secret("")

    def _has_failed(self, where: Where, key: str) -> bool:
        return any(self._converter.has_failed((*where, name)) for name in (key, f"{key}_file"))

    def _secret(
        self, given: Secret | None, file: str | None, where: Where, key: str
    ) -> Secret | None:
        """Return the secret: `None` if none is given, and blank if it is not at hand."""
        if file is None:
            return given
        where = (*where, f"{key}_file")
        if given is not None:
            self._report(where, f"`{key}` is set too; keep one of the two")
        try:
            return Secret(_read_secret(absolute(file, self._base)))
        except ValueError as error:
            if self._converter.secrets:  # without the path, which may be the secret misplaced
                self._report(where, f"{error}; name a readable file that holds only the {key}")
            return Secret("")


def _read_secret(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # a FIFO cannot hang
            data = file.read(_MAX_SECRET_BYTES + 1) or b""
    except OSError as error:
        raise ValueError(f"cannot read the file ({error.strerror})") from None
    text = data.decode("utf-8-sig", "replace").strip()
    if not text:
        raise ValueError("the file is empty")
    if len(data) > _MAX_SECRET_BYTES or not text.isprintable() or "\ufffd" in text:
        raise ValueError("the file is not one line of UTF-8 text")
    return text


def _is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return usable and not re.search(r"\s", url)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
