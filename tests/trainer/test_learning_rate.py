"""The rate of real schedules, after watcher has scaled them."""

import copy

import pytest

from watcher.launcher.injected.learning_rate import Rate

pytestmark = [pytest.mark.trainer, pytest.mark.filterwarnings("ignore")]


class ConfiguredWarmup:
    """Is built as DeepSpeed's WarmupLR is: its checkpoint holds nothing but the step."""

    def __init__(self, optimizer):
        self.optimizer, self.last_batch_iteration = optimizer, -1
        self.min_lrs, self.max_lrs, self.delta_lrs = [0.1], [1.0], [0.9]

    def step(self, iteration=None):
        self.last_batch_iteration = (
            self.last_batch_iteration + 1 if iteration is None else iteration
        )
        share = min(1, self.last_batch_iteration / 8)
        self.optimizer.param_groups[0]["lr"] = self.min_lrs[0] + self.delta_lrs[0] * share

    def state_dict(self):
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state):
        vars(self).update(state)


def optimizer():
    import torch

    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)


@pytest.mark.parametrize(
    "name", ["cosine", "sequential", "plateau", "one cycle", "greedy", "configured"]
)
def test_a_schedule_is_scaled_once_and_can_be_scaled_back(name):
    from torch.optim import lr_scheduler as lr
    from transformers import get_scheduler

    def build():
        sgd = optimizer()
        return sgd, {
            "cosine": lambda: lr.CosineAnnealingLR(sgd, 25, eta_min=0.1),
            "sequential": lambda: lr.SequentialLR(
                sgd, [lr.LinearLR(sgd, 0.1, total_iters=6), lr.ExponentialLR(sgd, 0.9)], [6]
            ),
            "plateau": lambda: lr.ReduceLROnPlateau(sgd, patience=6),
            "one cycle": lambda: lr.OneCycleLR(sgd, 1.0, 25),
            "greedy": lambda: get_scheduler("greedy", sgd, 0, 25),
            "configured": lambda: ConfiguredWarmup(sgd),
        }[name]()

    def rates_of(scales):
        (sgd, schedule), found = build(), []
        for step in range(20):
            if step in scales:  # a resume
                saved = copy.deepcopy((sgd.state_dict(), schedule.state_dict()))
                sgd, schedule = build()
                sgd.load_state_dict(saved[0])
                schedule.load_state_dict(saved[1])
                rate = Rate(sgd, schedule)
                rate.set_scale(scales[step])
            found.append(sgd.param_groups[0]["lr"])
            schedule.step(*[1.0] * (name in ("plateau", "greedy")))
            if step in scales:
                assert rate.check_after_first_step() == (scales[step] or 0.1)
        return found

    own = rates_of({})
    expected = own[:5] + [0.1 * each for each in own[5:15]] + own[15:]
    assert rates_of({5: 0.1, 8: None, 10: 0.1, 15: 1.0}) == pytest.approx(expected)


def test_an_optimizer_for_each_layer_is_scaled_and_goes_on_from_the_checkpoints_step():
    from transformers import get_scheduler
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    real = optimizer()
    (weight,) = real.param_groups[0]["params"]
    dummy = LayerWiseDummyOptimizer(optimizer_dict={weight: real})
    rate = Rate(dummy, get_scheduler("linear", dummy, 0, 100))
    rate.catch_up(49, None)
    rate.set_scale(0.1)
    weight.sum().backward()
    assert real.param_groups[0]["lr"] == pytest.approx(0.05)
    assert rate.check_after_first_step() == 0.1


def test_a_schedule_that_ignores_the_cut_is_found_out():
    from torch.optim.lr_scheduler import LRScheduler

    class Own(LRScheduler):
        def get_lr(self):
            return [1 / (1 + self.last_epoch)]

    schedule = Own(sgd := optimizer())
    rate = Rate(sgd, schedule)
    rate.set_scale(0.1)
    schedule.step()
    assert rate.check_after_first_step() == 1
