"""Reads what the name of an eval metric says about it."""

import re
from functools import lru_cache

_LOWER = (
    "loss|wer|cer|per|ter|mer|der|eer|error|err|mse|rmse|mae|mape|perplexity|ppl|fid|bpb|bpc"
    "|lpips|fvd|smape|mase|msle|rmsle|crps"
)
_HIGHER = (
    "acc|accuracy|accuracies|f1|f1score|fscore|precision|recall|auc|auroc|auprc|map|ap|mrr|ndcg|iou"
    "|miou|dice|bleu|sacrebleu|chrf|rougel?|rougelsum|meteor|cider|bertscore|exact|em|pearsonr?"
    "|spearmanr?|matthews|mcc|correlation|kappa|r2|psnr|ssim|reward|qwk|jaccard|kendall|kendalltau"
    "|rocauc|aucroc|prauc|bleurt|gleu|sari|pesq|stoi"
)
# Only where no other word decides, as `error_top5` is an error.
_HIGHER_ENDING = re.compile(
    r"\b((top|pass|hits?) ?(at)? ?(\d+|k)|(win|hit|pass) ?rate( (at )?\d+)?|rewards margins)$"
)
_NO_QUALITY = frozenset(("std", "threshold", "support", "number", "count", "weight", "scale"))
# Beside those, what describes an evaluation without grading it.
_DESCRIPTIVE = re.compile(
    r"\b(len|length|n|num|total|size|tokens?|samples?|examples?|steps?|epoch|time|seconds?|ms"
    r"|latency|mem|memory|logps|logits|log|odds|rewards|kl|entropy|norm|ratio|completions?"
    r"|clip|sampling|min|max|var|tp|tn|fp|fn|lr|temperature)\b"
)
_LOSSES = frozenset(("loss", "perplexity", "ppl", "bpb", "bpc"))
_ONE_SIDED = frozenset(("precision", "recall", "sensitivity", "specificity"))
_WORD = re.compile(r"[a-z0-9]+")


@lru_cache(maxsize=1024)
def direction(name: str) -> str:
    """Whether "min" or "max" is best, or "off" if the name does not say."""
    # From the end, as the name of an eval set comes before that of the metric.
    words = _WORD.findall(name.lower())
    if not _NO_QUALITY.isdisjoint(words):
        return "off"
    for word in reversed(words):
        if re.fullmatch(_LOWER, word) and (word != "per" or word == words[-1]):
            return "min"
        if re.fullmatch(f"({_HIGHER})[0-9]*", word):
            return "max"
    return "max" if _HIGHER_ENDING.search(" ".join(words)) else "off"


@lru_cache(maxsize=1024)
def may_be_quality(name: str) -> bool:
    words = _WORD.findall(name.lower())
    return _NO_QUALITY.isdisjoint(words) and not _DESCRIPTIVE.search(" ".join(words))


@lru_cache(maxsize=1024)
def is_loss(name: str) -> bool:
    """A loss also grows with confidence, where a score counts only right and wrong."""
    return not _LOSSES.isdisjoint(_WORD.findall(name.lower()))


@lru_cache(maxsize=1024)
def is_one_sided(name: str) -> bool:
    """A model that always gives one answer has a perfect score on these, and soon loses it."""
    return not _ONE_SIDED.isdisjoint(_WORD.findall(name.lower()))
