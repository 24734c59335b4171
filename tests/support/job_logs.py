"""What a job prints."""

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def raised(error, prefix="", top="<module>"):
    """A traceback. Any other `top` makes it one that the job caught and printed."""
    lines = [
        "Traceback (most recent call last):",
        f'  File "/code/train.py", line 9, in {top}',
        "    trainer.train()",
        '  File "/env/site-packages/transformers/trainer.py", line 99, in train',
        '    raise RuntimeError("No space left on device")',
        error,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def bar(first, last):
    return "".join(f"\r 5%|#| {n}/900 [00:{n % 60:02}<09:00, 1.5it/s]" for n in range(first, last))


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)
