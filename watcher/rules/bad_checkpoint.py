"""`bad_checkpoint`: saved weights that cannot be loaded, or that hold NaN."""

from typing import Annotated

from watcher.model.incident import Fault, Severity
from watcher.model.verification import Flaw, Verification
from watcher.rules import non_finite
from watcher.rules.base import Harm, RuleSpec
from watcher.rules.settings import RuleSettings, Seconds, about

NAME = "bad_checkpoint"
_COPY_ADVICE = "Check the disk, and whatever copies or syncs this folder."
_ADVICE = {
    Flaw.NON_FINITE: "Use bf16 rather than fp16, if the run does not already.",
    Flaw.NO_TENSORS: "The weights were probably not gathered before saving. Under DeepSpeed ZeRO-3,"
    " set stage3_gather_16bit_weights_on_model_save and save with trainer.save_model().",
}


class CheckpointSettings(RuleSettings, frozen=True, kw_only=True):
    after: Annotated[
        Seconds | None, about("How long files may take to arrive; by default, 30s to 5m")
    ] = None


def key_of(verification: Verification) -> str:
    """NaN in the weights and NaN in the log are one fault, so one message."""
    return non_finite.NAME if verification.flaw is Flaw.NON_FINITE else NAME


def fault_of(verification: Verification, name: str, good_step: int, *, has_spare: bool) -> Fault:
    """`has_spare`: there are other weights to use instead."""
    flaw = verification.flaw or Flaw.DAMAGED
    return Fault(
        rule=NAME,
        severity=Severity.WARNING if has_spare and flaw not in _ADVICE else Severity.CRITICAL,
        message=f"{name} cannot be used: {verification.reason}.",
        headline="NaN in the weights" if flaw is Flaw.NON_FINITE else "",
        good_step=good_step,
        advice=_ADVICE.get(flaw, _COPY_ADVICE),
        lower_rate=flaw is Flaw.NON_FINITE,
    )


RULE = RuleSpec(
    name=NAME,
    about="Saved weights that are damaged, empty or NaN",
    defaults=CheckpointSettings(),
    harm=Harm.RUINED,
    always_news=True,  # the final weights are written after the run has ended
)
