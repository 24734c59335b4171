"""Servers on loopback that record what they are sent.

Each is a context manager, and keeps its port through `down()`, `hang()` and `up()`.
"""

import asyncio
import email
import email.policy
import html
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.loopback import reserve_port


@dataclass
class Received:
    title: str
    text: str
    raw: object  # an EmailMessage, or Slack's JSON payload
    at: float = field(default_factory=time.time)


@dataclass
class Request:
    method: str
    path: str
    headers: object
    body: bytes

    def json(self):
        return json.loads(self.body)


class _Server:
    def __init__(self):
        self._holder = reserve_port()
        self.port = self._holder.getsockname()[1]
        self.held = 0  # how many requests `hang()` has caught
        self._answering = threading.Event()
        self._server = None
        self.up()

    def up(self):
        """Accept and answer. What was caught by `hang()` is recorded and answered now."""
        self._server = self._server or self._listen()
        self._answering.set()

    def hang(self):
        """Accept, and then say nothing."""
        self._answering.clear()
        self._server = self._server or self._listen()

    def down(self):
        """Refuse connections. What was caught by `hang()` is dropped."""
        server, self._server = self._server, None
        self._answering.set()
        if server:
            self._stop(server)

    def close(self):
        self.down()
        self._holder.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _wait_if_hanging(self):
        """Whether the request is still to be answered."""
        if not self._answering.is_set():
            self.held += 1
            self._answering.wait()
        return self._server is not None


class HttpRecorder(_Server):
    """Records `requests`. `refuse(request)` may return a status, a body and headers instead.

    With `tls` (an SSLContext) it speaks HTTPS. While `dripping`, a reply's body never ends.
    """

    def __init__(self, tls=None):
        self._tls = tls
        self.dripping = False
        self.hung_up = 0  # clients that have closed a dripping reply
        self.requests = []
        self.refuse = lambda request: None
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"

    def _accept(self, request):
        return 200, "ok"

    def _listen(self):
        recorder = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if not recorder._wait_if_hanging():
                    return
                request = Request(self.command, self.path, self.headers, body)
                recorder.requests.append(request)
                status, reply, *headers = recorder.refuse(request) or recorder._accept(request)
                content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                try:
                    self.send_response(status)
                    for name, value in dict(*headers).items():
                        self.send_header(name, value)
                    length = 10**6 if recorder.dripping else len(content)
                    self.send_header("Content-Length", str(length))
                    self.end_headers()
                    self.wfile.write(content)
                    while recorder.dripping and recorder._server:
                        self.wfile.write(b" ")
                        time.sleep(0.02)
                except OSError:  # the client gave up, or was killed
                    recorder.hung_up += 1

            do_GET = do_POST = answer

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        server = Server(("127.0.0.1", self.port), Handler)
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def _stop(self, server):
        server.shutdown()
        server.server_close()


class SlackServer(HttpRecorder):
    """Slack's webhook and bot API. Apprise finds it after `point_slack_at(server.port)`."""

    def __init__(self):
        self.messages = []
        self.uploads = []  # request bodies of the files that were shared to a channel
        self._uploaded = b""
        super().__init__()
        self.url = "slack://T000/B000/hookSecret123"
        self.bot_url = "slack://xoxb-1-botSecret123/#alerts"

    def _accept(self, request):
        match request.path.partition("?")[0]:
            case "/api/chat.postMessage":
                self._record(request.json())
                return 200, {"ok": True, "channel": "C000", "ts": "1.0"}
            case "/api/files.getUploadURLExternal":
                upload_url = f"http://127.0.0.1:{self.port}/upload"
                return 200, {"ok": True, "file_id": "F000", "upload_url": upload_url}
            case "/upload":
                self._uploaded = request.body
                return 200, f"OK - {len(request.body)}"
            case "/api/files.completeUploadExternal":
                self.uploads.append(self._uploaded)
                return 200, {"ok": True, "files": [{"id": "F000"}]}
            case path if path.startswith(("/services/", "/workflows/", "/triggers/")):
                self._record(request.json())
                return 200, "ok"
        return 404, "no_service"

    def _record(self, payload):
        """Title and text are kept as Slack would show them."""
        shown = payload.get("attachments", [payload])[0]
        title, text = (html.unescape(shown.get(key, "")) for key in ("title", "text"))
        self.messages.append(Received(title, text, payload))


class MailServer(_Server):
    """An SMTP server. With `tls` (an SSLContext) and `login` (user, password) it demands both.

    `refuse(received)` may return a reply such as "554 no", and `unknown` holds addresses to refuse.
    Those in `busy` are refused for now.
    """

    def __init__(self, tls=None, login=None):
        self.messages = []
        self.refuse = lambda received: None
        self.unknown, self.busy = set(), set()
        self.recipients = []  # an address for each copy that was accepted
        self._tls, self._login = tls, login
        super().__init__()
        self.url = f"mailto://127.0.0.1:{self.port}?from=watcher@example.test&to=team@example.test"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.unknown:
            return "550 5.1.1 no such user"
        if address in self.busy:
            return "451 4.7.1 greylisted"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if not await asyncio.to_thread(self._wait_if_hanging):
            return "421 going down"
        raw = email.message_from_bytes(envelope.content, policy=email.policy.default)
        received = Received(str(raw["Subject"]), raw.get_body(("plain",)).get_content(), raw)
        if reply := self.refuse(received):
            return reply
        self.messages.append(received)
        self.recipients += envelope.rcpt_tos
        return "250 OK"

    def _authenticate(self, server, session, envelope, mechanism, given):
        right = (given.login.decode(), given.password.decode()) == self._login
        return AuthResult(success=right, handled=False)

    def _listen(self):
        controller = Controller(
            self,
            hostname="127.0.0.1",
            port=self.port,
            server_hostname="mail.example.test",
            ready_timeout=60,
            tls_context=self._tls,
            require_starttls=bool(self._tls),
            authenticator=self._authenticate,
            auth_required=bool(self._login),
        )
        controller.start()
        return controller

    def _stop(self, controller):
        controller.stop()
