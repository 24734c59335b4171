"""Gives every transformers Trainer the callback, carries out its plan, and reports on it."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import traceback
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from . import finished, identity
from .attempt import Attempt, ending_of
from .job_process import JobProcess, harmless, wrap
from .learning_rate import Rate
from .records import StepFailed
from .updates import Guard, can_guard, is_replicated

_RESUME = "resume_from_checkpoint"
# A script may set these by whether it finds a checkpoint, or a launcher by the rank.
_NOT_TRAITS = (_RESUME, "overwrite_output_dir", "ignore_data_skip", "eval_on_start", "local_rank")
_calls: dict[int, _Call] = {}  # those under way, by the id of their Trainer's callback handler
_trained: WeakSet[Any] = WeakSet()  # models


def patch(trainer_module: Any) -> None:
    process = JobProcess.attach("trainer")
    trainer_class, handler_class = trainer_module.Trainer, trainer_module.CallbackHandler
    wrap(trainer_class, "train", functools.partial(_train, process))
    wrap(handler_class, "on_train_begin", functools.partial(_on_train_begin, process))
    wrap(handler_class, "on_step_end", _on_step_end)
    wrap(handler_class, "on_train_end", _on_train_end)
    if process.link.keeps:
        wrap(trainer_class, "_save_checkpoint", _save_checkpoint)


class _Call:
    """One call of `train()`. It has no `trainer` if a subclass runs a loop of its own."""

    def __init__(self, attempt: Attempt, trainer: Any = None) -> None:
        self.attempt, self.trainer = attempt, trainer
        self.callback: Any = None
        self.unchecked_rate: Rate | None = None
        self.guard: Guard | None = None
        self.continues = (
            trainer is not None and trainer.model in _trained and not trainer.model_init
        )
        if trainer is not None:
            _trained.add(trainer.model)

    def choose_checkpoint(self, own: Any) -> Any:
        """Returns the `resume_from_checkpoint` to use in place of the script's own."""
        plan = self.attempt.take_plan(resumes_itself=bool(own))
        # From the start, the script's own choice stands unless it has been set aside.
        if plan and (plan.checkpoint or own is True or (own and not os.path.isdir(own))):
            return plan.checkpoint
        return own

    def add_callback(self, handler: Any) -> None:
        """Adds it at the last moment, so that a script has had its chance to add its own."""
        for each in handler.callbacks:
            if any(kind.__name__ == "WatcherCallback" for kind in type(each).__mro__):
                self.callback = each
                break
        else:
            self.callback = importlib.import_module(".callback", __package__).WatcherCallback()
            handler.callbacks.append(self.callback)
        self.callback.folder = self.attempt.training.folder  # a trial has its own

    def set_rate(self, handler: Any, state: Any) -> float:
        """Returns the scale of the rate that is now in force."""
        plan, rate = self.attempt.plan, Rate(handler.optimizer, handler.lr_scheduler)
        self.unchecked_rate = rate
        if plan and state.global_step:
            logged = [row["learning_rate"] for row in state.log_history if "learning_rate" in row]
            rate.catch_up(state.global_step, logged[-1] if logged else None)
        # A later training on the same optimizer does not inherit this one's cut.
        rate.set_scale(plan.lr_scale if plan else None if state.global_step else 1.0)
        return rate.scale

    def restore_callbacks(self, handler: Any, state: Any) -> None:
        """Gives callbacks what they saved, so that early stopping does not count afresh."""
        saved = getattr(state, "stateful_callbacks", {}) if self.attempt.plan else {}
        for each in handler.callbacks:
            found = saved.get(type(each).__name__)
            if isinstance(found, dict):  # a list is for several callbacks of one class
                vars(each).update(found.get("attributes", {}))

    def guard_updates(self) -> None:
        if self.guard:  # auto_find_batch_size tries again
            self.guard.remove()
        plan = self.attempt.plan
        if plan and (plan.drop_budget or plan.skip_steps) and can_guard(self.trainer):
            self.guard = Guard(self.trainer, self.attempt, plan)

    def save_final_weights(self, result: Any) -> str | None:
        """Returns the folder from which a relaunch can take this training's outcome, if any."""
        attempt, trainer = self.attempt, self.trainer
        if not attempt.link.heals or attempt.trial or attempt.ranks.several_nodes:
            return None
        if not (is_replicated(trainer) and isinstance(result, tuple)):
            return None
        folder = finished.folder_for(attempt.link, attempt.training)
        finished.save_random_state(folder, attempt.ranks.rank)
        return folder if attempt.is_main and finished.save(folder, trainer, result) else None

    def report_start(self, args: Any, state: Any, lr_scale: float) -> None:
        only_model = bool(getattr(args, "save_only_model", False))
        self.attempt.began(
            state.global_step,
            max_steps=int(state.max_steps),
            lr_scale=lr_scale,
            can_resume=self.trainer is not None and not (only_model and args.deepspeed),
            can_drop=self.trainer is not None and can_guard(self.trainer),
            compares_rates=self.attempt.link.heals
            and identity.is_one_of_several(args.learning_rate),
            continues=self.continues,
            saves_optimizer=not only_model,
        )

    def end(self, step: int, error: BaseException | None, final_weights: str | None = None) -> None:
        if self.guard:
            self.guard.remove()
        frames = traceback.walk_tb(error.__traceback__) if isinstance(error, Exception) else ()
        if any(frame.f_code.co_name == "training_step" for frame, _ in frames):
            self.attempt.link.send(StepFailed(self.attempt.training, step + 1))
        # A script's own copy of the callback may be older than this code.
        if error and hasattr(self.callback, "on_train_error"):
            how = ending_of(error)
            on_purpose = how == "pruned" or (how == "sys_exit" and not getattr(error, "code", None))
            if how != "interrupted" or isinstance(error, KeyboardInterrupt):  # else a signal tells
                self.callback.on_train_error(error, on_purpose=on_purpose)
        stopped = bool(getattr(self.callback, "was_stopped", False))
        self.attempt.ended(step, error, stopped=stopped, final_weights=final_weights)


def _train(process: JobProcess, train: Any, trainer: Any, /, *given: Any, **named: Any) -> Any:
    call, key = None, id(trainer.callback_handler)
    with harmless("follow this training"):
        bound = inspect.signature(train).bind(trainer, *given, **named)
        call = _Call(_attempt(process, trainer, bound.arguments.get("trial")), trainer)
        bound.arguments[_RESUME] = call.choose_checkpoint(bound.arguments.get(_RESUME))
    if call is None:
        return train(trainer, *given, **named)
    if (plan := call.attempt.plan) and plan.finished and plan.checkpoint:
        call.attempt.replayed(plan)
        return finished.restore(plan.checkpoint, trainer, call.attempt.ranks.rank)
    _calls[key], final_weights = call, None
    try:
        result = train(*bound.args, **bound.kwargs)
    except BaseException as error:
        with harmless("report to the launcher"):
            call.end(trainer.state.global_step, error)
        raise
    finally:
        _calls.pop(key, None)
    with harmless("note the final weights"):
        final_weights = call.save_final_weights(result)
    with harmless("report to the launcher"):
        call.end(trainer.state.global_step, None, final_weights)
    return result


def _attempt(process: JobProcess, trainer: Any, trial: Any) -> Attempt:
    traits = identity.numbers_in(vars(trainer.args))
    for name in _NOT_TRAITS:
        traits.pop(name, None)
    traits["trainer"] = type(trainer).__name__
    with suppress(Exception):  # each is only a further clue
        traits["model"] = identity.model_digest(trainer.model)
    with suppress(Exception):
        traits["examples"] = str(len(trainer.train_dataset))
        traits["data"] = identity.data_digest(trainer.train_dataset)
    folder = trainer.args.output_dir if trial is None else trainer._get_output_dir(trial)
    return Attempt(process, folder, traits)


def _on_train_begin(
    process: JobProcess,
    begin: Any,
    handler: Any,
    /,
    args: Any,
    state: Any,
    *more: Any,
    **named: Any,
) -> Any:
    call, scale = None, 1.0
    with harmless("add the callback"):
        if id(handler) not in _calls:
            _calls[id(handler)] = _Call(Attempt(process, args.output_dir, {}))
        call = _calls[id(handler)]
        call.add_callback(handler)
    if call is None:
        return begin(handler, args, state, *more, **named)
    with harmless("set the learning rate"):
        if handler.optimizer is not None:
            scale = call.set_rate(handler, state)
    with harmless("guard the updates"):
        call.guard_updates()
    control = begin(handler, args, state, *more, **named)
    with harmless("restore the callbacks"):
        call.restore_callbacks(handler, state)
    with harmless("report to the launcher"):
        call.report_start(args, state, scale)
    return control


def _on_step_end(end: Any, handler: Any, /, args: Any, state: Any, *more: Any, **named: Any) -> Any:
    call = _calls.get(id(handler))
    if call and call.unchecked_rate:
        rate, call.unchecked_rate = call.unchecked_rate, None
        with harmless("check the learning rate"):
            call.attempt.stepped(state.global_step, rate.current(), rate.check_after_first_step())
    return end(handler, args, state, *more, **named)


def _on_train_end(
    end: Any, handler: Any, /, args: Any, state: Any, *more: Any, **named: Any
) -> Any:
    control = end(handler, args, state, *more, **named)
    call = _calls.get(id(handler))
    if call and call.trainer is None:
        with harmless("report to the launcher"):
            _calls.pop(id(handler)).end(state.global_step, None)
    return control


def _save_checkpoint(save: Any, trainer: Any, /, *given: Any, **named: Any) -> Any:
    """Saves, once watcher has had its turn to keep the checkpoint that this may delete."""
    call = _calls.get(id(trainer.callback_handler))
    if call:
        call.attempt.link.wait_for_answer()
    result = save(trainer, *given, **named)
    if call:
        call.attempt.saved(trainer.state.global_step)
    return result
