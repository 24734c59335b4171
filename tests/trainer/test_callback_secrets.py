"""People share their output folders, so the callback masks all that an alert would."""

import ast
import inspect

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
        "Max retries exceeded with url: /bot123:SECRET/sendMessage (Caused by NewConnectionError)",
        "Command '['mysql', '-pSECRET']' returned non-zero exit status 1.",
    ],
)
def test_an_errors_secret_is_masked(text):
    from watcher.callback import _error_texts

    (logged,) = _error_texts(RuntimeError(text))
    assert "SECRET" not in logged


def test_its_copy_of_the_masking_is_exact():
    from watcher import callback

    def definitions(module):
        body = ast.parse(inspect.getsource(module)).body
        named = [each for each in body if isinstance(each, ast.Assign | ast.FunctionDef)]
        return {getattr(each, "name", None) or each.targets[0].id: ast.dump(each) for each in named}

    original, copy = definitions(masking), definitions(callback)
    differing = {name for name in original if copy.get(name) != original[name]}
    assert differing == {"quote", "_LONGEST", "_END_KEPT"}
