"""The callback's log can be pushed to the Hub, so it masks all that an alert would."""

import pytest

from watcher.jobs.output import masking

pytestmark = pytest.mark.trainer


@pytest.mark.parametrize(
    "text",
    [
        "404 Client Error: Not Found for url: https://hooks.slack.com/services/T0/B0/SECRET",
        "Command '['upload', '--password', 'SECRET']' returned non-zero exit status 1.",
        "403 for https://host/file?sv=1&sig=SECRET",
        "Authorization: Basic SECRET==",
        "Incorrect API key provided: SECRET123",
        "bad credentials for github_pat_SECRET_aaaaaaaaaaaa",
        "MYTOKEN=SECRET",
    ],
)
def test_an_errors_secret_is_masked(text):
    from watcher.callback import _error_texts

    (logged,) = _error_texts(RuntimeError(text))
    assert "SECRET" not in logged


def test_its_copy_of_the_patterns_is_complete():
    from watcher import callback

    assert set(masking._SECRETS) <= set(callback._SECRETS)
