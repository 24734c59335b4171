"""Finds a training loss that rises: `loss_spike`, and `loss_divergence` if it stays up."""

from watcher.rules.loss.rule import DIVERGENCE_RULE, RISE, SPIKE_RULE, LossRise

__all__ = ["DIVERGENCE_RULE", "RISE", "SPIKE_RULE", "LossRise"]
