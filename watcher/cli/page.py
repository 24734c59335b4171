"""`watcher page`: a link that signs its owner in to the status page."""

import argparse
import socket
from urllib.parse import quote

from watcher.cli.stderr import refuse, say
from watcher.cli.watchers import open_watchers
from watcher.web.token import stored_token


def run(args: argparse.Namespace) -> int:
    with open_watchers(args.config) as watchers:
        settings = watchers[0].settings
        is_running = watchers[0].fleet.health().running
    if not (settings and (http := settings.http)):
        return refuse('the page is off. Add http: {listen: "127.0.0.1:9477"} to the config.')
    token = http.token or next(filter(None, (stored_token(w.state_dir) for w in watchers)), None)
    if token is None:
        return refuse("the page has no token yet. Start watcher with this config, as this user.")
    if not token.reveal():
        return refuse("http.token cannot be read here. Set its variable, or run this as its owner.")
    if not is_running:
        say("note: watcher is not running, so the page is down")
    secret = quote(token.reveal(), safe="", errors="surrogateescape")
    print(f"{http.address(socket.gethostname())}/?token={secret}")
    return 0
