"""Gives every Trainer the callback, and carries out the launcher's plan."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .learning_rate import lower_to
from .link import Link

_RESUME = "resume_from_checkpoint"
_scales: dict[str, float] = {}  # by folder: a later stage of the script keeps its own learning rate


def patch(trainer_module: Any) -> None:
    link = Link()
    _attach_callback(trainer_module.CallbackHandler, link)
    if link.resumes:
        _resume(trainer_module.Trainer, link)
    if link.keeps:
        _hold_rotation(trainer_module.Trainer, link)


@contextmanager
def _harmless(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"watcher: cannot {task}, and training goes on: {error}", file=sys.stderr)


def _attach_callback(handler_class: Any, link: Link) -> None:
    """At the last moment, so that a script has had its chance to add the callback itself."""
    begin, end = handler_class.on_train_begin, handler_class.on_train_end

    @functools.wraps(begin)
    def on_train_begin(handler: Any, args: Any, state: Any, *more: Any, **options: Any) -> Any:
        scale = 1.0
        with _harmless("add the callback"):
            names = {kind.__name__ for each in handler.callbacks for kind in type(each).__mro__}
            if "WatcherCallback" not in names:
                callback = importlib.import_module(".callback", __package__)
                handler.callbacks.append(callback.WatcherCallback())
        with _harmless("lower the learning rate"):
            wanted = _scales.get(args.output_dir, 1.0)
            scale = lower_to(wanted, handler.optimizer, handler.lr_scheduler)
        control = begin(handler, args, state, *more, **options)
        with _harmless("report to the launcher"):
            _report_start(link, args, state, scale)
        return control

    @functools.wraps(end)
    def on_train_end(handler: Any, args: Any, state: Any, *more: Any, **options: Any) -> Any:
        control = end(handler, args, state, *more, **options)
        if state.is_world_process_zero:
            link.report_end()
        return control

    handler_class.on_train_begin, handler_class.on_train_end = on_train_begin, on_train_end


def _report_start(link: Link, args: Any, state: Any, scale: float) -> None:
    if state.is_local_process_zero:
        ranks, is_main = args.world_size, bool(state.is_world_process_zero)
        link.report_start(
            args.output_dir,
            state.global_step,
            is_main=is_main,
            several_nodes=int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < ranks,
            lr_scale=scale,
        )
        if is_main:
            link.wait_for_answer()


def _resume(trainer_class: Any, link: Link) -> None:
    train = trainer_class.train
    signature = inspect.signature(train)

    @functools.wraps(train)
    def resuming(trainer: Any, *arguments: Any, **options: Any) -> Any:
        with _harmless("resume"):
            if claimed := link.claim(trainer.args.output_dir):
                checkpoint, _scales[trainer.args.output_dir] = claimed
                call = signature.bind(trainer, *arguments, **options)
                own = call.arguments.get(_RESUME)
                # From the start, the script's own choice stands unless it has been set aside.
                if checkpoint or own is True or (own and not os.path.isdir(own)):
                    call.arguments[_RESUME] = checkpoint
                arguments, options = call.args[1:], call.kwargs
        return train(trainer, *arguments, **options)

    trainer_class.train = resuming


def _hold_rotation(trainer_class: Any, link: Link) -> None:
    """A save deletes older checkpoints, so first let watcher keep the one before."""
    save = trainer_class._save_checkpoint

    @functools.wraps(save)
    def save_checkpoint(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if trainer.state.is_world_process_zero:
            link.wait_for_answer()
        result = save(trainer, *arguments, **options)
        with _harmless("report to the launcher"):
            if trainer.state.is_world_process_zero:
                link.report_save(trainer.args.output_dir, trainer.state.global_step)
        return result

    trainer_class._save_checkpoint = save_checkpoint
