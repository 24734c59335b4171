"""Train tiny models with the real Trainer and TRL, some of them set up so as not to learn.

One process makes every run that is asked for, as importing torch costs more than they do.
Faults act on arguments, weights or the reward function, never on the logs. Downloads nothing.
"""

import random
import sys
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

STEPS, REWARD_BREAKS_AT = 160, 55
WORDS = [f"w{n}" for n in range(29)]
LIKED = WORDS[:6]


def make_tokenizer():
    vocabulary = {word: n for n, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def make_model():
    config = LlamaConfig(
        vocab_size=len(WORDS) + 3,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    return LlamaForCausalLM(config)


def arguments(folder, **more):
    return {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "per_device_train_batch_size": 16,
        "learning_rate": 1e-2,
        "logging_steps": 2,
        "save_steps": 20,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "report_to": "none",
    } | more


def text(words, count):
    return " ".join(random.choices(words, k=count))


def plain(folder, model, **more):
    rows = [make_tokenizer()(text(LIKED, 8))["input_ids"] for _ in range(64)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(model, TrainingArguments(**arguments(folder, **more)), train_dataset=data)


def zero_rate(folder):
    return plain(folder, make_model(), learning_rate=0.0)


def frozen(folder):
    """As when an adapter is loaded for inference: backward works, and reaches no weight."""
    model = make_model().requires_grad_(False)
    model.enable_input_require_grads()
    return plain(folder, model)


def sft(folder):
    data = Dataset.from_list([{"text": text(LIKED, 8)} for _ in range(256)])
    config = SFTConfig(**arguments(folder, eval_strategy="steps", eval_steps=20))
    return SFTTrainer(
        make_model(),
        config,
        train_dataset=data,
        eval_dataset=data.take(16),
        processing_class=make_tokenizer(),
    )


def dpo(folder):
    pairs = [
        {"prompt": text(WORDS, 2), "chosen": f" {text(LIKED, 4)}", "rejected": f" {text(WORDS, 4)}"}
        for _ in range(256)
    ]
    model, reference = make_model(), make_model()
    reference.load_state_dict(model.state_dict())
    return DPOTrainer(
        model,
        reference,
        DPOConfig(**arguments(folder, learning_rate=3e-3)),
        train_dataset=Dataset.from_list(pairs),
        processing_class=make_tokenizer(),
    )


def grpo(folder, breaks_at=None):
    def liked_words(completions, trainer_state, **_):
        broken = breaks_at is not None and trainer_state.global_step >= breaks_at
        return [0.0 if broken else sum(map(LIKED.__contains__, c.split())) / 4 for c in completions]

    return GRPOTrainer(
        make_model(),
        liked_words,
        GRPOConfig(**arguments(folder, num_generations=8, max_completion_length=4)),
        train_dataset=Dataset.from_list([{"prompt": text(WORDS, 2)} for _ in range(64)]),
        processing_class=make_tokenizer(),
    )


def grpo_collapse(folder):
    return grpo(folder, REWARD_BREAKS_AT)


RUNS = {make.__name__: make for make in (zero_rate, frozen, sft, dpo, grpo, grpo_collapse)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:]:
        set_seed(0)
        RUNS[name](Path(sys.argv[1], name)).train()
