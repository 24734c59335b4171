"""Keeps a process on loopback, so that no test can reach the real Slack or a real mail host.

`python -m tests.support.loopback ARGS...` runs `watcher ARGS...` confined in this way, with
Slack at port $TEST_SLACK_PORT.
"""

import functools
import ipaddress
import os
import socket
import sys
from importlib.machinery import PathFinder

_SLACK_MODULE = "apprise.plugins.slack"
_LOOK_UPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_CONNECTS = {"socket.connect", "socket.sendto", "socket.sendmsg"}


def confine():
    """Refuse connections and name look-ups beyond loopback, for the rest of this process."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    socket.getfqdn = lambda name="": "tests.example.test"  # smtplib would look this machine up
    sys.addaudithook(_refuse_the_outside)
    point_slack_at(None)


def _refuse_the_outside(event, args):
    if event in _LOOK_UPS:
        host = args[0]
    elif event in _CONNECTS and args[0].family in (socket.AF_INET, socket.AF_INET6) and args[1]:
        host = args[1][0]
    else:
        return
    if not _is_local(host.decode() if isinstance(host, bytes) else host):
        raise PermissionError(f"tests stay on loopback: refused {event} for {host!r}")


def _is_local(host):
    if host in (None, "", "localhost"):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def reserve_port():
    """A socket that holds a loopback port without listening. A server can still bind that port."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


_closed = functools.cache(reserve_port)


class _SlackRedirect:
    """Redirects Apprise's Slack plugin as it loads, since importing it early takes a while."""

    port = None

    def find_spec(self, name, path, target=None):
        if name != _SLACK_MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_redirect(module):
            execute(module)
            self.apply(module.NotifySlack)

        spec.loader.exec_module = execute_and_redirect
        return spec

    def apply(self, plugin):
        base = f"http://127.0.0.1:{self.port or _closed().getsockname()[1]}"
        plugin.webhook_url = plugin.webhook_gov_url = f"{base}/services"
        plugin.workflow_url = f"{base}/workflows"
        plugin.workflow_trigger_url = f"{base}/triggers"
        plugin.api_url = base + "/api/{}"


_redirect = _SlackRedirect()


def point_slack_at(port):
    """Send all that Apprise means for Slack to this loopback port; with None, to a closed one."""
    _redirect.port = port
    if _SLACK_MODULE in sys.modules:
        _redirect.apply(sys.modules[_SLACK_MODULE].NotifySlack)
    elif _redirect not in sys.meta_path:
        sys.meta_path.insert(0, _redirect)


if __name__ == "__main__":
    confine()
    point_slack_at(os.environ.get("TEST_SLACK_PORT"))
    from watcher.__main__ import main

    sys.exit(main())
