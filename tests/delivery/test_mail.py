import html
import re
import ssl
import time

import pytest
import trustme

from tests.support.outbox import CHART, alert
from tests.support.servers import MailServer
from tests.support.waiting import wait_for
from watcher.model.message import Fact, Kind, Role
from watcher.present.charts import png

ADDRESSES = "from=watcher@example.test&to=team@example.test"
ELSEWHERE = "0.0.0.0"  # no loopback address, yet it leads to the test's own server


def page(message):
    return message.raw.get_body(("html",)).get_content()


def pictures(message):
    return [part for part in message.raw.walk() if part.get_content_type() == "image/png"]


def test_a_mail_has_html_an_inline_chart_and_a_text_part(post, mail):
    post.deliver(mail.url, alert("two  spaces", chart=CHART))
    (message,) = mail.messages
    (picture,) = pictures(message)
    assert picture.get_content().startswith(b"\x89PNG")
    assert f'src="cid:{picture["Content-ID"].strip("<>")}"' in page(message)
    assert [line for line in message.text.splitlines() if line] == [
        "two spaces: non_finite",
        "The loss is NaN; it was about 1.2.",
        "loss █▅▃▂▁ 2.6 to 1.2",
        "Resume with:",
        'resume_from_checkpoint="/runs/two  spaces/checkpoint-150"',
        "Run: /runs/two spaces",
        "Host: node-7",
        "Lower the learning rate.",
    ]


@pytest.mark.parametrize("option", ["", "&format=text", "&format=markdown"])
def test_names_stay_text(post, mail, option):
    name = "<script>x</script> &amp; 模型"
    post.deliver(mail.url + option, alert(name, host="<i>", advice="<img src=x>"))
    (message,) = mail.messages
    assert name in message.title
    assert name in message.text
    assert not any(tag in page(message) for tag in ("<script", "<i>", "<img"))


@pytest.mark.parametrize("name", ["=?utf-8?q?x?=", "模型 =?utf-8?b?eA==?= " + "long" * 50])
@pytest.mark.parametrize("takes_html", [True, False])
def test_a_name_that_looks_encoded_stays_text_in_the_subject(post, mail, name, takes_html):
    mail.refuse = lambda got: not takes_html and got.raw.get_body(("html",)) and "552 no"
    post.deliver(mail.url, alert(name))
    assert mail.messages[0].title == f"{name}: non_finite"


def test_a_chart_that_cannot_be_drawn_does_not_cost_the_message(post, mail, monkeypatch):
    monkeypatch.setattr(png, "render_png", lambda chart: 1 / 0)
    post.deliver(mail.url, alert(chart=CHART))
    (message,) = mail.messages
    assert "cid:" not in page(message)


def test_a_mail_refused_for_its_picture_goes_as_text(post, mail):
    mail.refuse = lambda received: pictures(received) and "552 5.3.4 too big"
    post.deliver(mail.url, alert(chart=CHART))
    (message,) = mail.messages
    assert "checkpoint-150" in message.text


def test_a_passing_refusal_is_retried_in_full(post, mail, quick_retries):
    mail.refuse = lambda received: "451 4.7.1 try later"
    post.put(alert(chart=CHART))
    post.start(team=mail.url)
    assert post.wait_for_error().startswith("SMTP 451")
    mail.refuse = lambda received: None
    post.wait_until_empty()
    assert [len(pictures(message)) for message in mail.messages] == [1]


@pytest.mark.parametrize("option", [",gone@example.test", "&cc=gone@example.test"])
def test_one_bad_address_neither_floods_nor_blocks_the_others(post, mail, option):
    mail.unknown = {"gone@example.test"}
    post.deliver(mail.url + option, alert("a"), alert("b"))
    assert [message.title for message in mail.messages] == ["a: non_finite", "b: non_finite"]
    assert "only some recipients got a message: SMTP 550" in post.health().error
    assert post.health().failing_since is None  # which would stop the heartbeat


@pytest.mark.parametrize("copy", ["cc", "bcc"])
@pytest.mark.parametrize("busy", ["team@example.test", "boss@example.test"])
def test_an_address_refused_for_now_gets_it_later_and_nobody_twice(
    post, mail, quick_retries, copy, busy
):
    mail.busy, mail.unknown = {busy}, {"gone@example.test"}
    post.put(alert())
    post.start(team=f"{mail.url},me@example.test&{copy}=boss@example.test,gone@example.test")
    assert post.wait_for_error().startswith("SMTP 451")
    mail.busy = set()
    post.wait_until_empty()
    assert sorted(mail.recipients) == [f"{name}@example.test" for name in ("boss", "me", "team")]


def test_a_reload_repeats_nothing_to_those_who_have_it(post, mail, quick_retries):
    url, mail.busy = f"{mail.url},me@example.test", {"me@example.test"}
    post.put(alert())
    senders = post.start(team=url)
    post.wait_for_error()
    senders.stop(60)
    mail.busy = set()
    post.deliver(url)
    assert sorted(mail.recipients) == ["me@example.test", "team@example.test"]


def test_a_server_that_is_slower_to_accept_than_to_connect_gets_one_copy(post, mail):
    mail.hang()
    post.retime(first_delay=0.01)
    post.put(alert())
    post.start(team=mail.url + "&cto=0.4")
    wait_for(lambda: mail.held)
    time.sleep(0.6)
    mail.up()
    post.wait_until_empty()
    assert (mail.held, len(mail.messages)) == (1, 1)


def test_mail_about_one_run_is_one_thread_and_asks_for_no_automatic_reply(post, mail):
    post.deliver(mail.url, alert("a"), alert("a", kind=Kind.RESOLVED), alert("b"))
    opened, resolved, other = (message.raw for message in mail.messages)
    assert opened["References"] == resolved["References"] == resolved["In-Reply-To"]
    assert other["References"] != opened["References"]
    assert opened["Message-ID"] != resolved["Message-ID"]
    assert {each["Auto-Submitted"] for each in (opened, resolved, other)} == {"auto-generated"}


def test_commands_can_be_copied_and_the_page_is_a_link(post, mail):
    command, address = "watcher rollback '/runs/a  <b>'", "http://node-7:9477/run?path=/runs/a"
    facts = [
        Fact("Run this", command, Role.RECOVERY),
        Fact("Page", address, Role.LINK),
        Fact("Evidence", "http://x.test"),
    ]
    post.deliver(mail.url, alert(facts=facts))
    (message,) = mail.messages
    assert command in message.text.splitlines()
    assert html.unescape(re.search("<pre[^>]*>(.*)</pre>", page(message))[1]) == command
    assert re.findall('href="(.*?)"', page(message)) == [address]
    assert address in message.text


def test_facts_are_ordered_by_their_role_whatever_their_words(post, mail):
    facts = [
        Fact("Resume with", "third"),
        Fact("Zuerst", "first", Role.RECOVERY),
        Fact("Dann", "second", Role.RESUME),
    ]
    post.deliver(mail.url, alert(facts=facts))
    text = mail.messages[0].text
    assert text.index("first") < text.index("second") < text.index("third")


def test_a_message_that_no_address_takes_stays_queued(post, mail):
    mail.unknown = {"team@example.test"}
    post.put(alert())
    post.start(team=mail.url)
    assert post.wait_for_error() == "SMTP 550: a recipient was refused"
    assert post.health().waiting == 1


@pytest.fixture
def secure(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", ELSEWHERE).configure_cert(context)
    with MailServer(tls=context, login=("me", "p@ss#word")) as server:
        yield server


def test_starttls_with_a_login(post, secure):
    post.put(alert())
    post.start(team=f"mailtos://me:p%40ss%23word@127.0.0.1:{secure.port}?{ADDRESSES}")
    wait_for(lambda: secure.messages or post.health().error)
    assert [message.title for message in secure.messages] == ["llama: non_finite"]


@pytest.mark.parametrize(
    ("start", "expected"),
    [("mailtos://me:wrong@", "SMTP 535: the login was refused"), ("mailto://", "SMTP 530")],
)
def test_a_refused_login_is_named(post, secure, start, expected):
    post.put(alert())
    post.start(team=f"{start}127.0.0.1:{secure.port}?{ADDRESSES}")
    assert post.wait_for_error().startswith(expected)


@pytest.mark.parametrize("option", ["", "&mode=insecure"])
def test_a_password_leaves_the_machine_only_over_tls(post, secure, mail, option):
    login = f"mailto://me:p%40ss%23word@{ELSEWHERE}"
    post.deliver(f"{login}:{secure.port}?{ADDRESSES}{option}", alert())
    assert len(secure.messages) == 1
    post.put(alert())
    post.start(team=f"{login}:{mail.port}?{ADDRESSES}{option}")
    assert "a password is sent only over TLS" in post.wait_for_error()


def test_a_relay_without_a_login_needs_no_tls(post, mail):
    post.deliver(f"mailto://{ELSEWHERE}:{mail.port}?{ADDRESSES}", alert())
    assert len(mail.messages) == 1


def test_an_untrusted_certificate_is_named(post, secure, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    post.put(alert())
    post.start(team=f"mailtos://me:p%40ss%23word@127.0.0.1:{secure.port}?{ADDRESSES}")
    assert "certificate is not trusted" in post.wait_for_error()
