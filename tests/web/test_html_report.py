import subprocess
import sys

from tests.support.views import broken, healthy, incident
from watcher.web.report import render_report


def test_an_incident_that_has_ended_is_reported_with_its_steps():
    report = render_report([healthy("a", [incident(rule="loss_spike", end_step=190)])], 0)
    assert "steps 180 to 190, resolved" in report


def test_a_close_up_that_shows_the_whole_curve_is_not_repeated():
    assert render_report([broken("a")], 0).count("<figure") == 1


def test_no_runs_is_still_a_report():
    assert "0 runs checked" in render_report([], 0)


def test_the_report_needs_no_web_server():
    code = "import sys, watcher.web.report; print({'flask', 'waitress', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
