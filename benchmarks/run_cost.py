"""What `watcher run --restarts 1` adds to start-up and to a step, on the tests' small CPU model.

Run from the repository root: `python -m benchmarks.run_cost`. Exits 1 if a target is missed.

Whole runs differ by more than these costs, so the job times each place where watcher takes part:
before its first line, at the start of training, in the callbacks, and waiting before a save.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

START_TARGET, STEP_TARGET = 0.3, 0.01
STEPS = 600
UNUSED_URL = "json://127.0.0.1:9"  # the job ends before any message


def job(folder):
    first_line_at = time.time()
    with open(f"/proc/{os.getppid()}/schedstat") as file:
        launcher_cpu = int(file.read().split()[0]) / 1e9
    import psutil
    from transformers import PrinterCallback

    from tests.support.train import make_trainer, parse_options

    flags = f"--output-dir {folder}/run --steps {STEPS + 1} --save-steps 100 --eval-steps 9999"
    trainer = make_trainer(parse_options(flags.split()))
    trainer.remove_callback(PrinterCallback)
    handler, parent = trainer.callback_handler, psutil.Process().parent()
    spent = {"first line": first_line_at, "begin": 0.0, "callbacks": 0.0, "waits": 0.0}

    spent["launcher"] = launcher_cpu

    def timed(function, key, clock):
        def call(*arguments, **options):
            began = clock()
            result = function(*arguments, **options)
            spent[key] += clock() - began
            return result

        return call

    def clocks():
        return time.thread_time(), sum(parent.cpu_times()[:2])

    def on_train_begin(*arguments, begin=handler.on_train_begin):
        control = timed(begin, "begin", time.perf_counter)(*arguments)
        handler.call_event = timed(handler.call_event, "callbacks", time.thread_time)
        if link := sys.modules.get("_watcher_job.link"):
            link.Link.wait_for_answer = timed(link.Link.wait_for_answer, "waits", time.perf_counter)
        spent["began"] = clocks()
        return control

    def on_step_begin(args, state, control, begin=handler.on_step_begin):
        if state.global_step == STEPS:
            spent["job"], spent["parent"] = map(float.__sub__, clocks(), spent["began"])
            spent["memory"] = parent.memory_info().rss
            print(json.dumps(spent), flush=True)
            os._exit(130)  # as at Ctrl-C, which is told to nobody
        return begin(args, state, control)

    handler.on_train_begin, handler.on_step_begin = on_train_begin, on_step_begin
    trainer.train()


def measure(*launcher):
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, sys.executable, "-m", __spec__.name, folder]
        environment = os.environ | {"XDG_STATE_HOME": folder, "HF_HUB_OFFLINE": "1"}
        began = time.time()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    spent = json.loads(done.stdout)
    return spent | {"first line": spent["first line"] - began}


def main():
    plain = measure()
    flags = ["run", "--restarts", "1", "--notify", UNUSED_URL, "--"]
    watched = measure(sys.executable, "-m", "watcher", *flags)
    added = {
        key: watched[key] - plain[key] for key in ("first line", "begin", "callbacks", "waits")
    }
    start = added["first line"] + added["begin"]
    each_step = (added["callbacks"] + added["waits"]) / STEPS
    step = watched["job"] / STEPS - each_step
    print(
        f"start-up: {start:.2f} s more (target {START_TARGET:g} s): {added['first line']:.2f} s"
        f" before the command ({watched['launcher']:.2f} s of CPU at most),"
        f" {added['begin']:.2f} s before the first step"
    )
    print(
        f"a step: {each_step * 1e6:.0f} us more on {step * 1e3:.1f} ms of CPU:"
        f" {each_step / step:.2%} (target {STEP_TARGET:.0%})"
    )
    print(
        f"beside the job: {watched['parent'] / STEPS * 1e3:.2f} ms of CPU a step,"
        f" {watched['memory'] / 2**20:.0f} MiB"
    )
    return int(start >= START_TARGET or each_step / step >= STEP_TARGET)


if __name__ == "__main__":
    raise SystemExit(job(sys.argv[1]) if sys.argv[1:] else main())
