import pytest

from watcher.delivery.apprise_url import url_problem


@pytest.mark.parametrize(
    "url",
    [
        "slack://T000/B000/abc",
        "slack://xoxb-1-abc/#alerts",
        "slack://xoxb-1-abc/+C0123ABC",
        "https://hooks.slack.com/services/T000/B000/abcDEF",
        "mailtos://me:p%40ss@example.test?smtp=mail.example.test&to=a@example.test,b@example.test",
        "ntfys://ntfy.example.test/topic",
    ],
)
def test_usable(url):
    assert url_problem(url) is None


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("hunter2", "scheme"),
        ("slak://T0/B0/hunter2", "did you mean slack://"),
        ("hunter2://x", "scheme"),
        ("slack://T0/B0/hunter2!", "token"),
        ("slack://T0/hunter2", "token"),
        ("slack://xoxb-1-hunter2/#a.b", "channel"),
        ("https://hooks.slack.com/services/T0/hunter2", "webhook address"),
        ("mailtos://me:hunter2#/x@example.test?from=a@example.test", "host"),
        ("mailtos://me:hunter2@example.test?to=bob", "recipient"),
        ("mailto://127.0.0.1", "sender"),
        ("json://me:hunter2@", "host"),
        ("json://127.0.0.1:99999/hunter2", "port"),
    ],
)
def test_unusable_says_why_and_quotes_nothing(url, expected, output):
    problem = url_problem(url)
    assert expected in problem
    assert "hunter2" not in problem + output()
