from apprise.plugins.discord import NotifyDiscord

from tests.support.outbox import CHART, alert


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
