# yaml-language-server: $schema=config.schema.json
#
# Every option of watcher. Only `watch` is required; `watcher init DIR` writes a short config.
# This file is valid as it stands, and the values in force are the defaults. A line that starts
# with "#:" is an example: remove those two characters and the space after them to use it.
# Relative paths are relative to this file. ${VAR} works in any value.

# Folders to search for runs, at any depth. ~ and globs work; a folder may appear later.
watch:
  - ~/runs
  #: - path: /scratch/*/pretrain
  #:   notify: [oncall]             # default: every destination
  #:   rules:                       # merged over the top-level rules
  #:     stall: {after: 2h}
  #:     throughput_drop: off
  #:   custom_rules:                # added to the top-level ones
  #:     - {name: exploding, when: "grad_norm > 100"}
  #:   keep_last_good: false        # these three replace the top-level values
  #:   stop: [non_finite, exploding]
  #:   command: off
  #:   logs: ["metrics.jsonl"]      # for other trainers: more logs, as globs inside a run
  #:   checkpoints: "step_{step}"   # how its checkpoints are named
  #:   keys: {loss: "lm loss"}      # what it calls the things that rules know
  #:   job_logs: ["../logs/*.out"]  # the job's output, if it is not found by itself

# Incidents and unsent messages; best on a local disk.
# Default: $STATE_DIRECTORY, else ~/.local/state/watcher.
#: state_dir: /var/lib/watcher

scan_interval: 10s                  # between scans; file events make local runs quicker
remind_after: 4h                    # repeats a critical incident that is still open; or off

# Where alerts go: any Apprise URL, or a Slack webhook address as Slack shows it.
# These are secrets, so take them from a variable or a file.
#: notify:
#:   team: ${SLACK_URL}
#:   oncall:
#:     url: ${MAIL_URL}
#:     min_severity: critical       # info, warning (the default) or critical
#:   archive: {url_file: secrets/archive}

# Every server of an Alertmanager cluster. An entry takes the same keys as a destination.
#: alertmanager: ["http://127.0.0.1:9093"]

# All rules are on. `NAME: off` is short for `NAME: {enabled: false}`.
rules:
  non_finite: {enabled: true}       # a loss that is NaN, infinite or dead at zero
  loss_spike:
    sensitivity: normal             # low, normal or high
  loss_divergence:
    sensitivity: normal
  eval_regression:
    #: tolerance: 5%                # from the best value; default: from the metric's noise
    #: patience: 3                  # bad evaluations; default: fewer for a larger regression
    #: metrics: {eval_wer: min, eval_score: max, eval_gen_len: off}  # default: by name
  not_learning:
    after: 40%                      # of max_steps, for a loss that is merely level
  rl_collapse:                      # GRPO, PPO and DPO: the reward falls or gives no signal
    sensitivity: normal
  bad_checkpoint:                   # saved weights that are damaged, empty or NaN
    #: after: 10 min                # for files to arrive; default: 30s to 5m
  stall:
    #: after: 30 min                # default: from the run's own pace
  throughput_drop:
    sensitivity: normal
  memory_ceiling:
    threshold: 95%                  # of the capacity
    #: limit: 80GiB                 # default: the logged or probed capacity
  disk_space:
    checkpoints: 2                  # how many more must fit
  unreadable:
    #: after: 10 min                # default: long enough for a write in progress
  finished: on                      # the notice at the end of a run

# Conditions over any logged key; see docs/custom-rules.md.
#: custom_rules:
#:   - name: kl_too_high
#:     when: "kl > 10"
#:     for_rows: 3                  # default: 1
#:     severity: warning            # the default; or info or critical
#:     message: "KL is {kl} at step {step}"

# Actions; see docs/actions.md.
keep_last_good: true                # hard links keep a healthy checkpoint from rotation
stop: false                         # needs the callback; true means [non_finite], or list rules
#: command:                         # one, or a list
#:   run: [/usr/local/bin/requeue, --hold]  # the program and its arguments; no shell
#:   rules: [non_finite, stall]
#:   timeout: 60s                   # the default
#:   causes: [preempted, crash]     # of a stall; default: any
#:   max_attempts: 3                # for each run; default: no limit

# The status page, /metrics, /healthz and /api/v1/runs. Off unless set.
#: http:
#:   listen: "127.0.0.1:9477"       # the default
#:   token: ${HTTP_TOKEN}           # or `token_file: PATH`; on loopback, one is made if unset
#:   allowed_hosts: [watcher.example.org]  # names besides this machine's own, for a proxy
#:   url: https://watcher.example.org      # for links in alerts; default: from `listen`

# A dead man's switch, pinged only while scans and delivery are healthy. Off unless set.
#: heartbeat:
#:   url: ${PING_URL}               # or `url_file: PATH`
#:   every: 5m                      # the default
