import re

import pytest
from apprise.plugins.dingtalk import NotifyDingTalk
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.feishu import NotifyFeishu
from apprise.plugins.google_chat import NotifyGoogleChat
from apprise.plugins.lark import NotifyLark
from apprise.plugins.wecombot import NotifyWeComBot

from tests.support.outbox import CHART, alert, sweep
from tests.support.waiting import wait_for
from watcher.model.message import Fact, Role


@pytest.fixture
def urls(secure_web, monkeypatch):
    """Each service's real plugin, pointed at `secure_web`."""
    place = f"127.0.0.1:{secure_web.port}"
    plugins = NotifyDingTalk, NotifyDiscord, NotifyFeishu, NotifyGoogleChat, NotifyLark
    for plugin in (*plugins, NotifyWeComBot):
        monkeypatch.setattr(plugin, "notify_url", f"https://{place}/")
    return {
        "dingtalk": "dingtalk://abcdef123456",
        "discord": f"discord://{'1' * 18}/{'t' * 64}",
        "feishu": "feishu://abcdef123456",
        "google_chat": "gchat://space/key/token",
        "lark": "lark://abcdef123456",
        "ntfy": f"ntfys://{place}/topic?mode=private",
        "teams": f"workflow://{place}/abc123/signature",
        "wecom": "wecombot://abcdef123456",
    }


def texts(server):
    return [str(request.json()).replace("\\", "") for request in server.requests]


@pytest.mark.parametrize("service", ["discord", "google_chat", "teams", "wecom", "ntfy"])
@pytest.mark.parametrize("name", ["run-{:03}", "lr_3e-4_[warm]_(a)_seed_{:03}"])
def test_a_digest_names_every_run_whatever_the_service_counts(
    post, secure_web, urls, service, name
):
    post.deliver(urls[service], *sweep(100, name=name))
    sent = " ".join(texts(secure_web)).replace("\u200b", "").replace("u200b", "")
    assert [each.name for each in sweep(100, name=name) if each.name not in sent] == []
    assert len(secure_web.requests) <= 7


@pytest.mark.parametrize("service", ["discord", "teams"])
def test_a_storm_too_long_to_list_says_how_many_it_leaves_out(post, secure_web, urls, service):
    post.deliver(urls[service], *sweep(500, name="a-rather-long-name-of-a-trial-{:03}"))
    (text,) = texts(secure_web)
    named = set(re.findall(r"trial-\d{3}", text))
    assert f"And {500 - len(named)} more: see watcher incidents" in text


def test_a_command_is_left_out_and_never_cut(post, secure_web, urls):
    facts = [
        Fact("Resume with", "here", Role.RESUME),
        Fact("Or", f"watcher run {'x' * 1000}", Role.RECOVERY),
    ]
    post.deliver(urls["teams"], alert(facts=facts))
    (text,) = texts(secure_web)
    assert "Resume with: here" in text
    assert "watcher run" not in text


@pytest.mark.parametrize(
    ("service", "reply", "expected"),
    [
        ("dingtalk", (200, {"errcode": 310000}), "the service answered errcode 310000"),
        ("wecom", (200, {"errcode": 45009}), "the service answered errcode 45009"),
        ("feishu", (200, {"code": 11232}), "the service answered code 11232"),
        ("feishu", (400, {"code": 9499}), "the service answered code 9499"),
        ("feishu", (200, {"code": 19001}), "the service answered code 19001"),
        ("lark", (200, {"code": 19021}), "the service answered code 19021"),
        ("ntfy", (429, {"code": 42901, "error": "limit"}), "HTTP 429 Too Many Requests"),
        ("ntfy", (500, {"code": 50001, "error": "oops"}), "HTTP 500 Internal Server Error"),
    ],
)
def test_a_refusal_is_no_delivery_and_the_retry_is_in_full(
    post, secure_web, urls, quick_retries, service, reply, expected
):
    errors = []

    def refuse_once(request):
        errors.append(post.health().error)
        return reply if len(errors) == 1 else (200, {"errcode": 0, "code": 0})

    secure_web.refuse = refuse_once
    post.deliver(urls[service], alert())
    assert errors == [None, expected]
    assert "checkpoint-150" in texts(secure_web)[1]


def test_a_message_that_is_always_refused_with_an_unknown_code_ends_as_its_title(
    post, secure_web, urls, quick_retries
):
    secure_web.refuse = lambda request: (200, {"errcode": 430102 * (b"poison" in request.body)})
    post.deliver(urls["dingtalk"], alert("a", summary="poison"), alert("b"))
    *_, stand_in, after = texts(secure_web)
    assert "a: non_finite" in stand_in
    assert "b: non_finite" in after


def test_a_rate_limit_never_costs_the_message(post, secure_web, urls, quick_retries):
    secure_web.refuse = lambda request: (200, {"errcode": 130101})
    post.put(alert())
    post.start(team=urls["dingtalk"])
    wait_for(lambda: len(secure_web.requests) >= 10)
    assert all("checkpoint-150" in text for text in texts(secure_web))


def test_google_chat_gets_paths_and_commands_as_they_are(post, secure_web, urls):
    name = "llama_3/lr_2e-5_[a]_(b)*<&>"
    post.deliver(urls["google_chat"], alert(name, summary="<users/all> ```` <http://a|b>"))
    text = secure_web.requests[0].json()["text"]
    assert f'resume_from_checkpoint="/runs/{name}/checkpoint-150"' in text
    assert text.count("```") == 2
    assert not any(markup in text for markup in ("\\", "<users/", "<http"))


def test_a_json_endpoint_gets_plain_text(post, web):
    post.deliver(f"json://127.0.0.1:{web.port}/hook?format=html", alert("<a>", chart=CHART))
    sent = web.requests[0].json()
    assert (sent["title"], sent["type"]) == ("<a>: non_finite", "failure")
    assert "█▅▃▂▁" in sent["message"]
    assert "/runs/<a>/" in sent["message"]
    assert not sent["attachments"]


def test_its_status_is_passed_on(post, web):
    web.refuse = lambda request: (401, "token_abc")
    post.put(alert())
    post.start(team=f"json://127.0.0.1:{web.port}/hook")
    assert post.wait_for_error() == "HTTP 401 Unauthorized"


def test_a_name_pings_nobody_on_discord(post, web, monkeypatch):
    monkeypatch.setattr(NotifyDiscord, "notify_url", web.url)
    post.deliver(f"discord://{'1' * 18}/{'t' * 64}", alert("@everyone <@123>"))
    sent = str(web.requests[0].json())
    assert "everyone" in sent
    assert "@everyone" not in sent
    assert "<@123>" not in sent
