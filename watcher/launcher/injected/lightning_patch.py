"""Follows every `fit` of a Lightning Trainer, carries out its plan, and reports on it.

The run's folder is the logger's, or else that of the checkpoints. A resume goes on in the same
folder, so Lightning keeps its record of the best checkpoints and the run stays one run.
"""

from __future__ import annotations

import csv
import functools
import glob
import importlib
import inspect
import json
import math
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from . import identity, lightning_updates
from .attempt import Attempt, ending_of
from .job_process import JobProcess, harmless, wrap
from .learning_rate import Rate
from .link import Link
from .ranks import Ranks
from .records import OtherWork

_CHECKPOINTS_LINK = "_watcher-checkpoints"  # leads from the run's folder to its checkpoints
_PLACE = "_watcher-place"
_FILE_LOGGERS = {"TensorBoardLogger", "CSVLogger"}
_SHARDED = {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"}  # they save folders
_EVALUATION = re.compile(r"(^|[_/])(val|valid|validation|eval)([_/]|$)")
_LASTING_BATCHES = 5
_fits: dict[int, _Fit] = {}  # those under way, by the id of their Trainer


def patch(trainer_module: Any) -> None:
    process = JobProcess.attach("lightning")
    trainer_class, call = trainer_module.Trainer, trainer_module.call
    wrap(trainer_class, "_run", _run)
    wrap(trainer_class, "save_checkpoint", _save_checkpoint)
    wrap(call, "_call_setup_hook", functools.partial(_set_up, process))
    wrap(call, "_call_callback_hooks", _call_hooks)
    wrap(trainer_module._CheckpointConnector, "_restore_modules_and_callbacks", _restore)


class _Fit:
    """One call of `fit` on one rank. It drives `WatcherCallback` as Trainer would."""

    def __init__(self, trainer: Any, own_checkpoint: Any) -> None:
        self.trainer, self.checkpoint = trainer, own_checkpoint
        self.attempt: Attempt | None = None
        self.is_tuned = False  # until then, training may be a search for a rate or a batch size
        self.saved_step: int | None = None
        self.has_unreported_save = False
        self._callback: Any = None
        self._state = SimpleNamespace(is_world_process_zero=trainer.is_global_zero)
        self._rates: list[Rate] = []
        self._has_stepped = False
        self._losses: list[Any] = []
        self._guard: lightning_updates.Guard | None = None

    def set_up(self, process: JobProcess) -> None:
        """Takes the plan, and sets where the run is written. Every rank has joined by now."""
        trainer = self.trainer
        link = process.link
        own, folder = json.loads(Ranks().agree(lambda: _folders(trainer, link)) or "[null, null]")
        if own is None:
            return
        self.attempt = attempt = Attempt(process, folder, _traits(trainer))
        if attempt.is_main:
            _bring_back(link, folder)
        plan = attempt.take_plan(resumes_itself=bool(self.checkpoint) or folder != own)
        if plan is None:
            attempt.training = process.latest = replace(attempt.training, folder=own)
            return
        if plan.checkpoint or not os.path.exists(self.checkpoint or ""):
            self.checkpoint = plan.checkpoint
        if folder != own:
            _move_to(trainer, own, folder)

    def on_train_start(self) -> None:
        trainer, attempt = self.trainer, self.attempt
        assert attempt
        folder, savers = attempt.training.folder, _savers(trainer)
        steps = trainer.estimated_stepping_batches
        self._state.max_steps = int(steps) if 0 < steps < math.inf else 0
        self._state.global_step = self._logged_step = trainer.global_step
        self._args = SimpleNamespace(
            output_dir=folder,
            process_index=trainer.global_rank,
            world_size=trainer.world_size,
            device=trainer.strategy.root_device,
            framework="lightning",
        )
        self._callback = importlib.import_module(".callback", __package__).WatcherCallback()
        self._tell("on_train_begin")
        with suppress(OSError):
            if attempt.is_main and (place := len(attempt.link.ended_folders())):
                Path(folder, _PLACE).write_text(str(place))
            if attempt.is_main and savers:
                _link_checkpoints(folder, os.path.realpath(savers[0].dirpath))
        if attempt.plan and attempt.plan.checkpoint:
            with harmless("find the last checkpoint"):
                _continue_last(savers, attempt.plan.checkpoint)
        with harmless("set the learning rate"):
            self._set_rates()
        can_drop = lightning_updates.can_guard(trainer)
        if can_drop and attempt.plan and attempt.plan.drop_budget:
            self._guard = lightning_updates.Guard(trainer, attempt, attempt.plan.drop_budget)
        saves_whole = bool(savers) or not trainer.checkpoint_callbacks
        attempt.began(
            trainer.global_step,
            max_steps=self._state.max_steps,
            lr_scale=self._rates[0].scale if self._rates else 1.0,
            can_resume=saves_whole and _SHARDED.isdisjoint(_kinds(trainer.strategy)),
            can_drop=can_drop,
        )

    def on_train_batch_start(self, batch: Any, *_: Any) -> None:
        if self._guard:
            self._guard.batches.append(batch)

    def on_train_batch_end(self, output: Any, *_: Any) -> None:
        trainer, state = self.trainer, self._state
        loss: Any = output.get("loss") if isinstance(output, dict) else output
        if trainer.is_global_zero and hasattr(loss, "detach") and loss.numel() == 1:
            self._losses.append(loss.detach().reshape(()))  # read only at a row, not to synchronise
        if trainer.global_step == state.global_step:
            return
        state.global_step = trainer.global_step
        if not self._has_stepped and self.attempt:
            self._has_stepped, rate = True, next(iter(self._rates), None)
            scale = rate.check_after_first_step() if rate else 1.0
            self.attempt.stepped(state.global_step, rate.current() if rate else None, scale)
        trainer.should_stop |= self._tell("on_step_end").should_training_stop
        if state.global_step - self._logged_step >= max(1, trainer.log_every_n_steps):
            self.log_loss()

    def on_validation_batch_end(self, *_: Any) -> None:
        self._tell("on_prediction_step")

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._tell("on_log", logs=self._metrics(of_evaluation=True))

    def on_train_end(self) -> None:
        self._state.global_step = self.trainer.global_step
        if not self.trainer.should_stop:  # the number of steps was an estimate
            self._state.max_steps = self.trainer.global_step
        self._tell("on_train_end", model=self.trainer.lightning_module)

    def log_loss(self) -> None:
        """Logs the mean loss since the last row. Like Trainer's, it leaves out a passing NaN."""
        losses, self._losses, self._logged_step = self._losses, [], self._state.global_step
        logs = self._metrics(of_evaluation=False)
        if losses:
            values = sys.modules["torch"].stack(losses).tolist()
            if any(map(math.isfinite, values[-_LASTING_BATCHES:])):
                values = list(filter(math.isfinite, values))
            # Lightning has divided each loss by the number of batches in a step.
            logs["loss"] = sum(values) / len(values) * self.trainer.accumulate_grad_batches
        if self._guard and self._guard.is_checking:  # what is not finite has changed no weights
            logs = {name: value for name, value in logs.items() if math.isfinite(value)}
        if self._rates:
            logs["learning_rate"] = self._rates[0].current()
        self._tell("on_log", logs=logs)

    def end(self, error: BaseException | None) -> None:
        if self._guard:
            self._guard.remove()
        if error and self._callback:
            is_clean_exit = type(error) is SystemExit and not error.code  # SIGTERM has a subclass
            self._callback.on_train_error(
                error, on_purpose=is_clean_exit or ending_of(error) == "pruned"
            )
        if self.attempt:
            stopped = bool(self._callback and self._callback.was_stopped)
            self.attempt.ended(self.trainer.global_step, error, stopped=stopped)

    def _metrics(self, *, of_evaluation: bool) -> dict[str, Any]:
        """Returns what the script has logged, without Lightning's second names for it."""
        found = self.trainer._logger_connector._callback_metrics  # the public name would gather
        return {
            name: float(value)
            for name, value in found.items()
            if bool(_EVALUATION.search(name)) == of_evaluation
            and value.numel() == 1
            and not (name.endswith(("_step", "_epoch")) and name.rpartition("_")[0] in found)
        }

    def _set_rates(self) -> None:
        trainer, plan = self.trainer, self.attempt and self.attempt.plan
        schedulers = {id(c.scheduler.optimizer): c.scheduler for c in trainer.lr_scheduler_configs}
        self._rates = [Rate(each, schedulers.get(id(each))) for each in trainer.optimizers]
        for rate in self._rates if plan else ():
            rate.set_scale(plan.lr_scale if plan else None)

    def _tell(self, event: str, **named: Any) -> Any:
        control = SimpleNamespace(
            should_training_stop=False, should_log=False, should_save=False, should_evaluate=False
        )
        if self._callback:
            getattr(self._callback, event)(self._args, self._state, control, **named)
        return control


def _run(run: Any, trainer: Any, /, *given: Any, **named: Any) -> Any:
    """Runs in each process of a `fit`, also in those that Lightning spawns."""
    fit, error = None, None
    with harmless("follow this training"):
        is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if trainer.state.fn == "fit" and not (is_tuning or trainer.fast_dev_run):
            own = inspect.signature(run).bind(trainer, *given, **named).arguments.get("ckpt_path")
            fit = _fits[id(trainer)] = _Fit(trainer, own)
    try:
        return run(trainer, *given, **named)
    except BaseException as raised:
        error = raised
        raise
    finally:
        if fit:
            del _fits[id(trainer)]
            with harmless("report to the launcher"):
                fit.end(error)
        error = None  # its traceback holds this frame, and so the model


def _set_up(process: JobProcess, set_up: Any, trainer: Any, /) -> Any:
    if fit := _fits.get(id(trainer)):
        with harmless("resume"):
            fit.set_up(process)
    return set_up(trainer)


def _restore(
    restore: Any, connector: Any, checkpoint: Any = None, /, *given: Any, **named: Any
) -> Any:
    fit = _fits.get(id(connector.trainer))
    if fit and fit.checkpoint != checkpoint:
        # The job wrote this file itself, and its hyperparameters may be of any class.
        has_choice = "weights_only" in inspect.signature(restore).parameters
        checkpoint, given, named = fit.checkpoint, (), {"weights_only": False} if has_choice else {}
    return restore(connector, checkpoint, *given, **named)


def _call_hooks(call: Any, trainer: Any, hook: str, /, *given: Any, **named: Any) -> Any:
    fit = _fits.get(id(trainer))
    if not (fit and fit.attempt):
        return call(trainer, hook, *given, **named)
    if fit.is_tuned and hasattr(fit, hook):
        with harmless("follow this training"):
            getattr(fit, hook)(*given)
    result = call(trainer, hook, *given, **named)
    fit.is_tuned = fit.is_tuned or hook == "on_fit_start"
    if fit.has_unreported_save:  # only now has the checkpoint that it replaces been deleted
        fit.has_unreported_save = False
        fit.attempt.saved(trainer.global_step)
    return result


def _save_checkpoint(save: Any, trainer: Any, filepath: Any, *given: Any, **named: Any) -> Any:
    """Saves, once watcher has had its turn to keep the checkpoint that this may delete."""
    fit, staged = _fits.get(id(trainer)), None
    if fit and fit.attempt and fit.is_tuned:
        with harmless("report to the launcher"):
            path = os.path.realpath(filepath)
            if not any(path.startswith(os.path.realpath(s.dirpath)) for s in _savers(trainer)):
                fit.attempt.send(OtherWork(path))
            if fit.saved_step != trainer.global_step:
                fit.attempt.link.wait_for_answer()
                fit.saved_step, fit.has_unreported_save = trainer.global_step, True
            is_plain = type(trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
            if trainer.is_global_zero and is_plain and _is_kept(path, fit.attempt.training.folder):
                staged = f"{path}.new"  # a write in place would change the kept copy too
    result = save(trainer, staged or filepath, *given, **named)
    if staged:
        os.replace(staged, filepath)
    return result


def _kinds(thing: Any) -> set[str]:
    return {kind.__name__ for kind in type(thing).__mro__}


def _file_loggers(trainer: Any) -> list[Any]:
    return [each for each in trainer.loggers if not _FILE_LOGGERS.isdisjoint(_kinds(each))]


def _savers(trainer: Any) -> list[Any]:
    """Returns the callbacks whose checkpoints can be resumed, first those that save the latest."""
    savers = [
        each
        for each in trainer.checkpoint_callbacks
        if "ModelCheckpoint" in _kinds(each)
        and not (each.save_weights_only or "://" in str(each.dirpath))
    ]
    return sorted(savers, key=lambda each: bool(each.monitor) and not each.save_last)


def _named_folder(trainer: Any) -> str | None:
    """Returns the folder for checkpoints that stays the same from launch to launch, if any."""
    savers = _savers(trainer)
    if savers and (savers[0].dirpath or not trainer.loggers):
        usual = os.path.join(trainer.default_root_dir, "checkpoints")
        return os.path.realpath(savers[0].dirpath or usual)
    return None


def _run_folder(trainer: Any) -> str | None:
    """Returns `None` for a training that writes nothing on this machine's disks."""
    loggers = _file_loggers(trainer)
    if not loggers and (_named_folder(trainer) or not _savers(trainer)):
        return _named_folder(trainer)
    logger = (loggers or trainer.loggers)[0]
    if not loggers:
        logger.experiment  # noqa: B018 - a tracker has no version before this
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    folder = os.path.join(logger.save_dir or trainer.default_root_dir, str(logger.name), version)
    return None if "://" in folder else os.path.realpath(folder)


def _folders(trainer: Any, link: Link) -> str:
    """Returns, as JSON, the folder that the script would use and the one that a plan may be for.

    They differ where each launch gets a new `version_N`, or a tracker's new id.
    """
    own = folder = _run_folder(trainer)
    if own and own != _named_folder(trainer):
        planned = (each.training.folder for each in link.plans if not link.is_used(each))
        siblings = (each for each in planned if os.path.dirname(each) == os.path.dirname(own))
        place = len(link.ended_folders())
        folder = next((each for each in siblings if _place_of(each) == place), own)
    return json.dumps([own, folder])


def _place_of(folder: str) -> int:
    """Returns how many trainings its script had done before. Nothing else tells folds apart."""
    with suppress(OSError, ValueError):
        return int(Path(folder, _PLACE).read_text())
    return 0


def _traits(trainer: Any) -> dict[str, str]:
    model = trainer.lightning_module
    limits = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val")
    traits = identity.numbers_in({**model.hparams, **{n: getattr(trainer, n) for n in limits}})
    traits["trainer"] = type(model).__name__
    with suppress(Exception):  # it is only a further clue
        traits["model"] = identity.model_digest(model)
    return traits


def _move_to(trainer: Any, own: str, folder: str) -> None:
    """Makes the loggers and the checkpoints go on in the folder of the run that is resumed."""
    for saver in trainer.checkpoint_callbacks:
        if getattr(saver, "dirpath", "") is None:
            saver.dirpath = os.path.join(folder, "checkpoints")
    number = os.path.basename(folder).removeprefix("version_")
    for logger in _file_loggers(trainer):
        if logger._experiment is None and os.path.realpath(logger.log_dir) == own:
            logger._version = int(number) if number.isdecimal() else os.path.basename(folder)
            if "CSVLogger" in _kinds(logger) and trainer.is_global_zero:
                _continue_table(logger)


def _continue_table(logger: Any) -> None:
    """Opens a CSVLogger on its earlier rows, which it would otherwise delete."""
    table = os.path.join(logger.log_dir, "metrics.csv")
    if os.path.exists(table):
        os.rename(table, f"{table}.earlier")
        try:
            writer = logger.experiment
        finally:
            os.rename(f"{table}.earlier", table)
        with open(table, newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])


def _continue_last(savers: list[Any], checkpoint: str) -> None:
    """Names a `last.ckpt` that was saved after the checkpoint, which would otherwise go stale."""
    for saver in savers:
        found = glob.glob(os.path.join(glob.escape(str(saver.dirpath)), "last*.ckpt"))
        later = [each for each in found if os.path.getmtime(each) >= os.path.getmtime(checkpoint)]
        if saver.save_last and later and not saver.last_model_path:
            saver.last_model_path = min(later, key=os.path.getmtime)


def _link_checkpoints(folder: str, checkpoints: str) -> None:
    link = os.path.join(folder, _CHECKPOINTS_LINK)
    with suppress(FileNotFoundError):
        os.unlink(link)
    if checkpoints not in (folder, os.path.join(folder, "checkpoints")):
        os.symlink(os.path.relpath(checkpoints, folder), link)


def _kept_copies(path: str, folder: str) -> list[str]:
    kept, name = os.path.join(folder, "_watcher-kept"), os.path.basename(path)
    return glob.glob(os.path.join(glob.escape(kept), "checkpoint-*", glob.escape(name)))


def _is_kept(path: str, folder: str) -> bool:
    return os.path.exists(path) and any(
        os.path.samefile(path, c) for c in _kept_copies(path, folder)
    )


def _bring_back(link: Link, folder: str) -> None:
    """Restores the planned checkpoint from its kept copy, if the script has deleted it."""
    for plan in link.plans:
        path = plan.checkpoint
        if path and plan.training.folder == folder and not os.path.exists(path):
            copies = _kept_copies(path, link.backups.get(folder, folder))
            if copies:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.link(max(copies, key=os.path.getmtime), path)
