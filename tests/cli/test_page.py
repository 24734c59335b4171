import json
import urllib.request

from tests.support.views import GivenFleet, serving
from watcher.cli.main import main
from watcher.store.store import Store


def page(tmp_path, capsys, **config):
    path = tmp_path / "watcher.yaml"
    path.write_text(json.dumps({"watch": "runs", "state_dir": "state", **config}))
    with Store(str(tmp_path / "state")):
        code = main(["page", "--config", str(path)])
    return code, *capsys.readouterr()


def test_the_link_signs_in_with_a_made_token_or_the_configs(tmp_path, capsys):
    (tmp_path / "state").mkdir()
    for token in (None, "a b&c=é"):
        with serving(GivenFleet([]), state_dir=tmp_path / "state", token=token) as port:
            http = {"listen": port} | ({"token": token} if token else {})
            code, link, _ = page(tmp_path, capsys, http=http)
            with urllib.request.urlopen(link.strip(), timeout=60) as reply:
                assert (code, reply.status) == (0, 200)


def test_it_says_what_is_missing(tmp_path, capsys):
    assert "the page is off" in page(tmp_path, capsys)[2]
    assert "no token yet" in page(tmp_path, capsys, http={})[2]
    assert "cannot be read" in page(tmp_path, capsys, http={"token": "${NOT_SET_HERE}"})[2]
