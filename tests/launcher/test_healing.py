"""Real processes, folders and mail, with recorded rows in place of torch."""

import json
import os
import shlex
import signal
import sys

import psutil
import pytest

from tests.support.daemon import Daemon, recorder, titles, watcher
from tests.support.launching import Launch, replay, start_steps
from tests.support.training import checkpoints
from tests.support.waiting import wait_for
from tests.support.weights import weights

SOON = {"stall": {"after": "3s"}}


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def launch(tmp_path, mail):
    return lambda *arguments, **config: Launch(tmp_path, *arguments, notify=[mail.url], **config)


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("fault", "said"),
    [("crash", "SIGKILL"), ("oom", "GPU memory"), ("nan", "NaN"), ("hang", "progress")],
)
def test_a_restart_is_one_message(launch, run, mail, fault, said):
    rules = SOON if fault == "hang" else {}
    with launch(replay(run, fault, "healthy"), "--restarts 2", rules=rules) as job:
        assert job.finish() == 0
    assert start_steps(run) == [0, 150]
    restart, finish = mail.messages
    assert "restart 1 of 2" in restart.title
    assert all(each in restart.text for each in (said, "checkpoint-150", "Steps lost: "))
    assert finish.title == "run: finished"
    assert "Restarts: 1" in finish.text
    assert checkpoints(run) == ["checkpoint-250", "checkpoint-300"]
    assert not (run / "_watcher-kept").exists()
    assert "Set aside: checkpoint-150" not in restart.text
    assert "watcher rollback" not in restart.text


def test_by_default_a_death_is_told_once_with_its_cause_and_nothing_is_moved(launch, run, mail):
    record = run.parent / "incidents"
    with launch(replay(run, "oom"), command=[recorder(record, "stall")]) as job:
        assert job.finish() == 1
    (told,) = mail.messages
    assert "out of GPU memory" in told.title
    assert "checkpoint-150" in told.text
    assert checkpoints(run) == ["checkpoint-100", "checkpoint-150"]
    assert not (run / "_watcher-rolled-back").exists()
    assert "Rotation" not in told.text
    assert json.loads(record.read_text())["cause"] == "gpu_memory"


def test_by_default_nan_is_told_and_the_job_is_left_alone(launch, run, mail):
    with launch(replay(run, "nan")) as job:
        assert job.finish() == 0
    assert "non_finite" in titles(mail)[0]
    assert titles(mail)[-1].endswith("finished with an open incident")
    assert start_steps(run) == [0]


def test_a_fault_in_every_launch_ends_with_the_commands_status(launch, run, mail):
    with launch(replay(run, "crash"), "--restarts 9") as job:
        assert job.finish() == -signal.SIGKILL
    assert start_steps(run) == [0, 150, 150]
    assert [title.split("]")[0] for title in titles(mail)] == ["[warning"] * 2 + ["[critical"]
    assert "3 times with no progress" in mail.messages[-1].text


def test_a_death_before_any_trainer_has_its_cause(launch, mail):
    with launch([sys.executable, "-c", "import trasnformers"]) as job:
        assert job.finish() == 1
    (told,) = mail.messages
    assert "ModuleNotFoundError" in told.title
    assert "trasnformers" in told.text


def test_a_launch_that_dies_while_loading_does_not_lose_the_checkpoint(launch, run, tmp_path, mail):
    second_dies = f'[ -d {run} ] && mkdir {tmp_path}/once 2>&- && exit 7; exec "$@"'
    command = ["sh", "-c", second_dies, "-", *replay(run, "oom", "healthy")]
    with launch(command, "--restarts 2") as job:
        assert job.finish() == 0
    assert start_steps(run) == [0, 150]
    never_began, resumed, _ = mail.messages
    assert "did not begin to resume from checkpoint-150" in never_began.text
    assert "exited with code 7" in resumed.text
    assert "GPU memory" not in resumed.title + resumed.text
    assert "Restarted from checkpoint-150" in resumed.text


@pytest.mark.parametrize(("flag", "launches"), [("", ["-"]), ("--resume-with=-r", ["-", "-r"])])
def test_a_command_that_watcher_cannot_resume_needs_the_words(
    launch, tmp_path, mail, flag, launches
):
    script = tmp_path / "loop.py"
    script.write_text(
        f"import sys; print(sys.argv[1:] or ['-'], file=open('{script}.log', 'a')); 1/0"
    )
    with launch([sys.executable, script], f"--restarts 1 {flag}") as job:
        assert job.finish() == 1
    assert (tmp_path / "loop.py.log").read_text().split() == [str([each]) for each in launches]
    assert ("same error" if flag else "--resume-with") in mail.messages[-1].text
    assert len(mail.messages) == len(launches)


def test_a_hang_with_no_restart_left_is_ended_and_nobody_is_blamed(launch, run, mail):
    with launch(replay(run, "crash", "hang"), "--restarts 1", rules=SOON) as job:
        assert job.finish() == -signal.SIGTERM
    assert len(mail.messages) == 2
    assert "Watcher ended the job. Not restarted" in mail.messages[-1].text
    assert "Stop it" not in mail.messages[-1].text
    assert json.loads(watcher("why", run, "--format", "json").stdout)["cause"] == "hung"


def test_a_crash_is_restarted_with_the_stall_rule_off(launch, run, mail):
    with launch(replay(run, "crash"), "--restarts 1", rules={"stall": "off"}) as job:
        assert job.finish() == -signal.SIGKILL
    (title,) = titles(mail)
    assert "restart 1 of 1" in title


def test_a_named_checkpoint_is_not_gone_back_to_again_after_a_requeue(launch, run):
    command = replay(run, "crash", "crash@260", "healthy")
    for flags in ("", *[f"--resume {run}/checkpoint-100"] * 2):
        with launch(command, flags) as job:
            job.finish()
    assert start_steps(run) == [0, 100, 250]
    assert [each.name for each in run.glob("_watcher-rolled-back/*/*")] == ["checkpoint-150"]


def test_with_no_checkpoint_it_starts_again(launch, run, mail):
    with launch(replay(run, "crash@30", "healthy"), "--restarts 1") as job:
        assert job.finish() == 0
    assert start_steps(run) == [0, 0]
    assert "from the start" in mail.messages[0].text


def test_a_script_that_does_not_resume_is_reported(launch, run, mail):
    with launch(replay(run, "crash", "forget@999"), "--restarts 1") as job:
        assert job.finish() == 0
    assert "it began at step 0, and not at 150" in mail.messages[0].text
    assert "Restarted from" not in mail.messages[0].text


def test_an_earlier_launchs_final_weights_do_not_end_the_healed_one(launch, run, tmp_path, mail):
    (tmp_path / "nan").write_bytes(weights(float("nan")))
    (tmp_path / "sound").write_bytes(weights(1.0))
    slow_save = f"mkdir {tmp_path}/once 2>&- && w=nan || {{ sleep 1; w=sound; }}"
    script = f'"$@"; {slow_save}; cp {tmp_path}/$w {run}/model.safetensors'
    with launch(["sh", "-c", script, "-", *replay(run, "healthy")], "--restarts 2") as job:
        assert job.finish() == 0
    assert (run / "model.safetensors").read_bytes() == weights(1.0)
    assert len(start_steps(run)) == 2
    assert "NaN in the weights" in titles(mail)[-2]
    assert titles(mail)[-1] == "run: finished"


def test_a_stage_whose_final_weights_are_unknown_is_not_trained_again(launch, run, mail):
    stage = shlex.join(replay(run, "healthy", "oom"))
    with launch(["sh", "-c", f"{stage} && {stage}"], "--restarts 1") as job:
        assert job.finish() == 1
    assert "an earlier stage" in mail.messages[-1].text


def test_a_folder_with_the_time_in_its_name_is_followed(launch, tmp_path, mail):
    command = replay(tmp_path / "run-{time}", "nan", "crash@160", "healthy")
    with launch(command, "--restarts 2") as job:
        assert job.finish() == 0
    assert sorted(map(start_steps, tmp_path.glob("run-*"))) == [[0], [150], [150]]
    checked = watcher("check", *tmp_path.glob("run-*"))
    assert (checked.returncode, checked.stdout.count("continued")) == (0, 2)
    assert len(mail.messages) == 3
    assert "Restarts: 2" in mail.messages[-1].text


def test_a_script_that_hides_the_exit_code_is_still_restarted(launch, run):
    command = ["sh", "-c", '"$@"; echo done', "-", *replay(run, "oom", "healthy")]
    with launch(command, "--restarts 1") as job:
        assert job.finish() == 0
    assert start_steps(run) == [0, 150]


def test_the_rate_is_lowered_for_the_weights_alone_and_stays_so(launch, run):
    command = replay(run, "crash@120", "nan", "crash@160", "healthy")
    with launch(command, "--restarts 3 --lr-scale 0.1") as job:
        assert job.finish() == 0
    starts = [line.split()[2::3] for line in job.output.splitlines() if line.startswith("from ")]
    assert starts == [["0", "1"], ["100", "1"], ["150", "0.1"], ["150", "0.1"]]


def test_resume_lowers_the_rate_again_only_if_the_run_broke_again(launch, run):
    def start_of(word, flags):
        with launch(replay(run, word), flags, keep_last_good=True) as job:
            job.wait_for_output("striking")
            wait_for(lambda: "non_finite" in job.output or word == "hold@160")
            job.process.terminate()
            job.finish()
        return next(line for line in job.output.splitlines() if line.startswith("from "))

    lower = f"--resume {run} --lr-scale 0.1"
    assert start_of("nan@210", "") == "from step 0 at scale 1"
    assert start_of("hold@160", lower) == "from step 150 at scale 0.1"
    assert start_of("hold@160", lower) == "from step 150 at scale 0.1"
    assert start_of("nan@210", f"--resume {run}") == "from step 150 at scale 0.1"
    assert start_of("hold@160", lower) == "from step 150 at scale 0.01"


def test_a_divergence_that_is_not_restarted_goes_on(launch, run, mail):
    with launch(replay(run, "crash", "diverge@252"), "--restarts 1") as job:
        wait_for(lambda: any("not restarted" in title for title in titles(mail)))
        (run / "go").touch()
        assert job.finish() == 0
    assert "loss_divergence" in titles(mail)[-2]
    assert titles(mail)[-1].endswith("finished with an open incident")


def test_a_job_that_was_left_alone_and_recovers_has_its_recovery_told(launch, run, mail):
    stage = shlex.join(replay(run, "healthy", "hold"))
    with launch(["sh", "-c", f"{stage} && {stage}; sleep 3"], "--restarts 1", rules=SOON) as job:
        wait_for(lambda: any("not restarted" in title for title in titles(mail)))
        (run / "go").touch()
        assert job.finish() == 0
    assert "[resolved] run: stall" in titles(mail)


@pytest.mark.parametrize("target", ["watcher", "trainer"])
def test_what_a_person_ended_is_not_restarted(launch, run, mail, target):
    with launch(replay(run, "hold"), "--restarts 2") as job:
        job.wait_for_output("striking")
        trainer = next(each for each in job.descendants() if str(run) in each.cmdline())
        (trainer if target == "trainer" else job.process).terminate()
        assert job.finish() == -signal.SIGTERM
    assert start_steps(run) == [0]
    (title,) = titles(mail)
    assert title.startswith("[warning] run: stall, cancelled")


def test_ctrl_c_pages_nobody(launch, run, mail):
    with launch(replay(run, "hold"), "--restarts 2") as job:
        job.wait_for_output("striking")
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.finish() == -signal.SIGINT
    assert (start_steps(run), titles(mail)) == ([0], [])


def test_a_job_that_exits_at_slurms_warning_is_not_restarted(launch, run):
    with launch(replay(run, "requeue"), "--restarts 2") as job:
        job.wait_for_output("waiting for a signal")
        job.process.send_signal(signal.SIGUSR1)
        assert job.finish() == 3
    assert start_steps(run) == [0]


def test_a_signal_that_was_handled_excuses_no_crash(launch, run):
    with launch(replay(run, "warned", "crash", "healthy"), "--restarts 2") as job:
        job.wait_for_output("waiting for a signal")
        job.process.send_signal(signal.SIGUSR1)
        assert job.finish() == 0
    assert start_steps(run) == [0, 150, 150]


def test_a_restart_ends_the_jobs_orphans_and_no_other_process(tmp_path, launch, run):
    """The neighbour shares watcher's process group, as `tee` in a pipeline does."""
    orphan = f'(setsid sleep 600 & echo $! >> {tmp_path}/orphans); exec "$@"'
    command = ["sh", "-c", orphan, "-", *replay(run, "crash", "healthy")]
    neighbour = psutil.Popen(["sleep", "600"], process_group=0)
    same_group = {"start_new_session": False, "process_group": neighbour.pid}
    try:
        with launch(command, "--restarts 1", popen=same_group) as job:
            assert job.finish() == 0
        first, last = map(int, (tmp_path / "orphans").read_text().split())
        psutil.Process(last).kill()  # what a finished command leaves behind is its own affair
        assert not psutil.pid_exists(first) or is_gone(psutil.Process(first))
        assert neighbour.poll() is None
    finally:
        neighbour.kill()
        neighbour.wait()


def test_restarts_are_refused_on_several_nodes(launch, run, mail):
    nodes = {"SLURM_JOB_NUM_NODES": "2"}
    with launch(replay(run, "crash"), "--restarts 2", environment=nodes) as job:
        assert job.finish() == -signal.SIGKILL
    assert "--restarts is refused" in job.output
    assert start_steps(run) == [0]
    assert "several nodes" in mail.messages[0].text


def test_yesterdays_faults_in_the_same_folder_are_no_news(tmp_path, launch, run, mail):
    with Launch(tmp_path, replay(run, "nan")) as job:
        assert job.finish() == 0
    with launch(replay(run, "crash", "crash", "healthy"), "--restarts 1") as job:
        assert job.finish() == 0
    assert start_steps(run) == [0, 0, 150]
    assert len(mail.messages) == 2


def test_status_shows_the_run_while_it_trains_and_afterwards(launch, run):
    def steps():
        shown = watcher("status", "--config", job.config, "--format", "json").stdout
        return [each["step"] for each in json.loads(shown)["runs"]]

    with launch(replay(run, "hold"), scan_interval="0.2s") as job:
        wait_for(lambda: steps() == [170])
        (run / "go").touch()
        assert job.finish() == 0
    assert steps() == [300]


def test_a_daemon_on_the_same_config_sends_the_alerts_alone(tmp_path, mail):
    config = {"notify": [mail.url], "watch": [str(tmp_path / "runs")]}
    with Daemon(tmp_path, **config) as daemon:
        command = replay(daemon.runs / "run", "healthy")
        assert watcher("run", "--config", daemon.config, "--", *command).returncode == 0
        daemon.catch_up()
    assert titles(mail) == ["run: finished"]


@pytest.mark.parametrize(("fault", "said"), [("healthy", "finished"), ("oom", "stall")])
def test_beside_a_daemon_an_address_that_only_run_knows_is_told(tmp_path, mail, fault, said):
    own = mail.url.replace("team@", "me@")
    with Daemon(tmp_path, notify=[mail.url], watch=[str(tmp_path / "runs")]) as daemon:
        flags = ["--config", daemon.config, "--notify", own, "--notify", mail.url]
        watcher("run", *flags, "--", *replay(daemon.runs / "run", fault))
        wait_for(lambda: "team@example.test" in mail.recipients)
        daemon.catch_up()
    assert sorted(mail.recipients) == ["me@example.test", "team@example.test"]
    assert [title for title in titles(mail) if said not in title] == []


def test_the_last_message_waits_for_a_slow_server(launch, run, mail):
    mail.hang()
    with launch(replay(run, "healthy")) as job:
        wait_for(lambda: mail.held)
        assert job.process.poll() is None
        mail.up()
        assert job.finish() == 0
    assert titles(mail) == ["run: finished"]


def test_a_message_that_cannot_be_sent_is_named(launch, run, mail):
    mail.down()
    with launch(replay(run, "hold")) as job:
        job.wait_for_output("striking")
        job.process.terminate()
        assert job.finish() == -signal.SIGTERM
    assert "will get its last messages" in job.output
