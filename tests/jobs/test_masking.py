"""Quoted lines lose their secrets, and keep what explains a failure."""

import base64
import random
import string

import pytest

from tests.support.job_logs import OOM
from watcher.jobs.output.masking import quote

FAILED = "subprocess.CalledProcessError: Command '{}' returned non-zero exit status 1."


@pytest.mark.parametrize(
    "line",
    [
        "HF_TOKEN=SECRET",
        "{'api_key': 'SECRET with spaces', 'lr': 1}",
        "['train.py', '--hub_token', 'SECRET', '--x']",
        "train.py --wandb-key SECRET",
        "Authorization: Bearer SECRET.123",
        "Incorrect API key provided: SECRET123",
        "postgres://me:SECRET@db/x",
        "https://me:SECRET@host/x.json",
        "https://host/file?X-Amz-Signature=SECRET&x=1",
        "https://host/file.json?code=SECRET",
        "https://hooks.slack.com/services/T0/B0/SECRET",
        "HTTPSConnectionPool(host='h', port=443): Max retries exceeded with url: /services/T/SECRET"
        " (Caused by NewConnectionError)",
        "404 Client Error: Not Found for url: https://api.telegram.org/bot123:SECRET/sendMessage",
        "could not post to https://ntfy.sh/SECRET.",
        "Failed to load slack://SECRET/b/c",
        FAILED.format(["mysql", "-u", "me", "-pSECRET"]),
        FAILED.format(["curl", "-u", "me:SECRET", "https://host"]),
        FAILED.format(["sshpass", "-p", "a SECRET b", "scp"]),
        FAILED.format("PGPW=SECRET psql -h db"),
        FAILED.format("redis-cli -a SECRET ping"),
        "Command '['login', 'SECRET']' timed out after 5 seconds",
        "['python', 'train.py', '--db', 'SECRET'] exits with return code = 1",
        "run.sh: line 3: 42 Killed                  python train.py --db=SECRET",
        "run.sh: line 3: 42 Segmentation fault      (core dumped) python train.py SECRET",
        "train.py: error: unrecognized arguments: --db SECRET",
        "No such file or directory: 'mysqldump -u root -pSECRET db'",
        "it broke in curl --user me:SECRET https://host",
        "RuntimeError: failed to run: login SECRET",
        "No connection adapters were found for 'ntfy.sh/SECRET'",
        "401 for hf_SECRET" + "a" * 28,
        "sk-proj-SECRET-" + "a" * 20,
        "login SECRET" + "0a" * 17,
        "x " * 140 + "password=SECRET " + "y " * 200,
    ],
)
def test_a_secret_is_masked(line):
    assert "SECRET" not in quote(line)


@pytest.mark.parametrize(
    "line",
    [
        OOM,
        "KeyError: 'input_ids'",
        "ZeRORuntimeException: set PYTHONUNBUFFERED=1",
        "ValueError: pad_token=None, max_tokens=512",
        "No such file: '/scratch/me/Meta-Llama-3.1-8B-Instruct_lr2e-5_bs32/checkpoint-1500'",
        "No such file: 'data/OpenWebText/shards/train/part0001'",
        "OSError: [Errno 2] No such file or directory: '/exp/Qwen2VL7BInstruct_lr2e5/ckpt'",
        "ImportError: flash_attn.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
        "mkdir -p /data failed, and so did ssh -p 22",
        "No such key: s3://bucket/runs/gpt/step_100",
        "See https://pytorch.org/docs/stable/notes/cuda.html#environment-variables).",
        "'Qwen2VLForConditionalGeneration' is no GPT2LMHeadModel or Wav2Vec2BertForCTC",
        "CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemmStridedBatched",
        "PytorchStreamWriter failed writing file data/12 at 0x00007f3a2b1c4d5e",
        "cannot connect to tcp://10.0.0.2:29500",
        FAILED.format(["/env/bin/python", "-u", "src/train.py", "--config", "/etc/gpt.yaml"]),
    ],
)
def test_other_text_is_left_alone(line):
    assert quote(line) == line


def test_a_failed_request_keeps_its_host_and_its_reason():
    line = "404 for url: https://hooks.slack.com/services/T0/B0/x (Not Found)"
    assert quote(line) == "404 for url: https://hooks.slack.com/*** (Not Found)"


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: "".join(rng.choices(string.ascii_letters + string.digits, k=24)),
        lambda rng: "hf_" + "".join(rng.choices(string.ascii_letters, k=34)),
        lambda rng: "".join(rng.choices(string.ascii_uppercase + "234567", k=20)),
        lambda rng: "".join(rng.choices(string.ascii_lowercase + string.digits, k=24)),
        lambda rng: rng.randbytes(20).hex(),
        lambda rng: base64.b64encode(rng.randbytes(30)).decode(),
        lambda rng: base64.urlsafe_b64encode(rng.randbytes(33)).decode(),
    ],
)
def test_99_in_100_random_strings_with_no_name_beside_them_are_masked(make):
    rng = random.Random(0)
    keys = [make(rng) for _ in range(500)]
    assert len([key for key in keys if key in quote(f"rejected {key} today")]) <= len(keys) / 100
