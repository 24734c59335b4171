"""What the job has reported of its trainings during one launch."""

from collections.abc import Sequence

from watcher.launcher.injected.records import (
    Began,
    Ended,
    Imported,
    OtherWork,
    Plan,
    Refused,
    Stepped,
)
from watcher.launcher.job_link import Report


class Trainings:
    def __init__(self, plans: Sequence[Plan]) -> None:
        """`plans` are those that the launch was given. The last is for the run that broke."""
        self.plan = plans[-1] if plans else None
        self.began: list[Began] = []  # of rank 0, if that is on this node
        self.stepped: Stepped | None = None  # of the latest training, like `ended`
        self.ended: Ended | None = None
        self.refused: Refused | None = None
        self.is_other_node = False  # ranks train here, but rank 0 does not
        self.several_nodes = False
        self.other_work = False
        self._imported = False

    def take(self, report: Report) -> None:
        match report:
            case Imported():
                self._imported = True
            case OtherWork():
                self.other_work |= self.ended is None  # the final save is no work of its own
            case Began(is_main=False):
                self.is_other_node, self.several_nodes = not self.began, True
            case Began():
                # torchrun's own restart, or a smaller batch size, begins the same training again.
                if self.latest and self.latest.training == report.training:
                    self.began.pop()
                self.began.append(report)
                self.stepped = self.ended = None
                self.is_other_node = False
                self.several_nodes |= report.several_nodes
            case Stepped():
                self.stepped = report
            case Ended(began=True):
                self.ended = report
            case Refused():
                self.refused = report

    @property
    def latest(self) -> Began | None:
        return self.began[-1] if self.began else None

    @property
    def only_loading(self) -> bool:
        """Whether the script is one that takes plans, and has yet to do any work."""
        return self._imported and not (self.began or self.other_work or self.is_other_node)

    @property
    def ended_on_purpose(self) -> bool:
        ended = self.ended
        if ended and ended.how == "sys_exit":
            return not ended.exit_code
        return ended is not None and ended.how in ("pruned", "interrupted")

    @property
    def lr_scale(self) -> float:
        """The share of the script's own rate that is in force, or is planned."""
        if known := self.stepped or self.latest:
            return known.lr_scale
        return (self.plan and self.plan.lr_scale) or 1.0
