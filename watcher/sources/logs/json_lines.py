"""Parses logs of one JSON object a line: those of LLaMA-Factory, ms-swift and any script."""

from typing import Any

from xxhash import xxh3_64_digest

from watcher.model.rows import Row
from watcher.sources.dialects import LAST_STEPS, STEPS, step_of
from watcher.sources.logs.parser import LineParser
from watcher.sources.steps import is_summary
from watcher.sources.values import MAX_STEP, amount, numbers_of, whole

# What LLaMA-Factory writes on every line, with or without a metric.
_PROGRESS_KEYS = frozenset(
    {*STEPS, *LAST_STEPS, "epoch", "percentage", "elapsed_time"}
    | {"throughput", "total_tokens", "vram_allocated", "vram_reserved"}
)
_TRAINER_SIDECAR_KEYS = frozenset({"current_steps", "global_step/max_steps"})


class JsonLinesParser(LineParser):
    def row(self, entry: dict[str, Any]) -> Row | None:
        cursor = self.cursor
        if "log_history" in entry or "last_model_checkpoint" in entry:  # ms-swift's last line
            cursor.ended = bool(cursor.launch)
            cursor.step = max(cursor.step, whole(entry.get("global_step")) or 0)
            return None
        values, nested = numbers_of(entry)
        step, total = step_of(values), step_of(values, LAST_STEPS) or None
        plan = self.translator.plan(values)
        trains, measures = plan.loss is not None, not _PROGRESS_KEYS.issuperset(values)
        if step is None:
            if not (cursor.launch and (trains or plan.evals)):
                cursor.foreign += 1
                return None
            step = min(MAX_STEP, cursor.loss_step + (cursor.gap or 1)) if trains else cursor.step
            total = cursor.max_steps
        cursor.by_trainer = cursor.by_trainer or not _TRAINER_SIDECAR_KEYS.isdisjoint(entry)
        elapsed = amount(values.get("elapsed_time"))
        clock_restarted = elapsed is not None and elapsed < (cursor.elapsed or 0) - 1
        # Where several ranks write a row, only their timings differ.
        losses = [item for item in values.items() if item[0].endswith("loss")]
        figures, before = xxh3_64_digest(repr((step, losses)).encode()), cursor.figures
        cursor.figures = figures
        if losses and figures == before and not clock_restarted:
            return None
        went_back = step < cursor.step
        if trains:
            if cursor.ended and not clock_restarted and step > cursor.step:
                cursor.ended = False
            elif not cursor.launch or clock_restarted or went_back or step <= cursor.loss_step:
                self.relaunch(step - 1)
        elif not cursor.launch:
            self.relaunch(step - 1)
        elif total != cursor.max_steps or (went_back and not clock_restarted):
            # An evaluation or a prediction after training counts its own batches as steps.
            step, total = cursor.step, cursor.max_steps
        elif clock_restarted and measures:
            self.relaunch(step or -1)
        cursor.step, cursor.max_steps = max(step, cursor.step), total or cursor.max_steps
        cursor.elapsed = elapsed if elapsed is not None else cursor.elapsed
        if not measures:
            # Before the last step, such a line may be an evaluation whose name the log leaves out.
            cursor.ended = cursor.ended or cursor.step >= (cursor.max_steps or cursor.step + 1)
            return None
        row = self.translator.row(cursor.step, values, nested)
        cursor.ended = cursor.ended or (is_summary(row) and "train_runtime" in values)
        return row
