"""A plain loop that logs to wandb and to both of MLflow's stores, and turns NaN at step 30."""

import os
import time

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}

import mlflow
import wandb

clients = [
    mlflow.MlflowClient(uri) for uri in ("sqlite:///mlflow.db", f"file://{os.getcwd()}/mlruns")
]
runs = [client.create_run(client.create_experiment("tiny")).info.run_id for client in clients]
with wandb.init(project="tiny") as tracked:
    for step in range(1, 3000):
        loss = 3 / step if step < 30 else float("nan")
        tracked.log({"loss": loss}, step=step)
        for client, run in zip(clients, runs, strict=True):
            client.log_metric(run, "loss", loss, step=step)
        if os.path.exists("stop"):
            break
        time.sleep(0.1)
