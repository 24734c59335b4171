import ssl

import pytest
import trustme

from tests.support.outbox import CHART, alert
from tests.support.servers import MailServer
from tests.support.waiting import wait_for
from watcher.charts import png

ADDRESSES = "from=watcher@example.test&to=team@example.test"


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
    authority.issue_cert("127.0.0.1").configure_cert(context)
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


def test_an_untrusted_certificate_is_named(post, secure, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    post.put(alert())
    post.start(team=f"mailtos://me:p%40ss%23word@127.0.0.1:{secure.port}?{ADDRESSES}")
    assert "certificate is not trusted" in post.wait_for_error()
