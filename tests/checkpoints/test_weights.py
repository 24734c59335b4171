import io
import json
import math
import pickle
import random
import zipfile

import pytest

from tests.support.weights import safetensors, torch_file, weights
from watcher.checkpoints.weights.verify import files_of, verify

GOOD = weights(0.5)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
INDEX = {
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
}


def zipped(listed_at=0):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}, 2))
        archive.filelist[0].header_offset = listed_at
    return buffer.getvalue()


def fp8(dtype, byte):
    header = json.dumps({"w": {"dtype": dtype, "data_offsets": [0, 8]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes([byte] * 8)


ZIP, FILE, NAN_FILE = zipped(), torch_file([0.5] * 8), torch_file([math.nan] * 8)
MODEL_STATES = "global_step9/mp_rank_00_model_states.pt"
RANK_0 = "global_step9/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"
DEEPSPEED = {
    "latest": b"global_step9",
    "rng_state_0.pth": ZIP,
    "rng_state_1.pth": ZIP,
    MODEL_STATES: ZIP,
    RANK_0: FILE,
}
RANK_1 = {"global_step9/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt": ZIP}
DCP = {"pytorch_model_fsdp_0/__0_0.distcp": ZIP}
SHARD_1 = "pytorch_model_fsdp_0/__1_0.distcp"
LAST_ITEM = {"relative_path": "__1_0.distcp", "offset": len(FILE), "length": len(FILE)}
METADATA = {"pytorch_model_fsdp_0/.metadata": pickle.dumps(["__0_0.distcp", LAST_ITEM])}


def verified(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return verify(str(folder), files_of(str(folder)))


@pytest.mark.parametrize(
    ("files", "integrity", "words"),
    [
        ({"model.safetensors": GOOD}, "verified", ""),
        ({"model.safetensors": GOOD[:-1]}, "bad", "is cut short"),
        ({"model.safetensors": GOOD[:20]}, "bad", "is cut short"),
        ({"model.safetensors": GOOD[:5]}, "bad", "is cut short"),
        ({"pytorch_model.bin": zipped(listed_at=2**63 + 5)}, "bad", "is damaged"),
        ({"optimizer.pt": ZIP}, "unverified", "no weights"),
        ({"optimizer.pt": ZIP, "projector.pt": ZIP}, "unverified", "no weights"),
        ({"model.safetensors": GOOD, "model_stats.bin": bytes(99)}, "verified", ""),
        ({"model.safetensors": GOOD, "._model.safetensors": bytes(99)}, "verified", ""),
        ({"adapter_model.safetensors": GOOD} | INDEX, "verified", ""),
        ({"model.safetensors": GOOD.replace(b"F32", b"I32")}, "unverified", "no floating-point"),
        ({"model.safetensors": fp8("F8_E4M3", 0x7E)}, "verified", ""),
        ({"model.safetensors": fp8("F8_E4M3", 0xFF)}, "bad", "NaN"),
        ({"model.safetensors": fp8("F8_E5M2", 0x7B)}, "verified", ""),
        ({"model.safetensors": fp8("F8_E5M2", 0x7E)}, "bad", "NaN"),
        ({"last.ckpt": torch_file([1, 2], [math.nan], [1, 2, math.nan])}, "verified", ""),
        ({"last.ckpt": torch_file([1, 2], [math.nan] * 2)}, "bad", "NaN"),
        ({SHARDS[0]: GOOD}, "bad", f"{SHARDS[1]} is missing"),
        (dict.fromkeys(SHARDS, GOOD), "bad", "index.json is missing"),
        ({"model.safetensors": safetensors(a=[], b=[], norm=[1])}, "bad", "2 of the 3"),
        ({"pytorch_lora_weights.safetensors": weights(math.nan)}, "bad", "NaN"),
        ({"model.safetensors": GOOD, "done.pt": b""}, "verified", ""),
        ({"model.safetensors": b""}, "bad", "is empty"),
        ({"model.safetensors": bytes(len(GOOD))}, "bad", "zeros"),
        ({"adapter_model.safetensors": safetensors()}, "bad", "no tensors"),
        ({"adapter_model.safetensors": safetensors(lora=[])}, "bad", "no tensors"),
        ({"adapter_model.bin": ZIP}, "bad", "no tensors"),
        ({"model.safetensors": GOOD, "optimizer.pt": ZIP[:-1]}, "bad", "optimizer.pt is cut"),
        ({"model.safetensors": safetensors(weight=[math.inf])}, "bad", "Infinity"),
        ({"model.safetensors": safetensors(mask=[-math.inf])}, "verified", ""),
        ({"model.safetensors": safetensors(w=[math.nan], **{"w.absmax": [1]})}, "verified", ""),
        ({"model.safetensors": LFS}, "unverified", "LFS"),
        ({"model.safetensors": b"some other format"}, "unverified", "unknown format"),
        ({"pytorch_model.bin": pickle.dumps({}, 2)}, "unverified", "unknown format"),
        ({"config.json": b"{}"}, "unverified", "no weights"),
        (INDEX, "unverified", "no weights"),
        (INDEX | dict.fromkeys(SHARDS, GOOD), "verified", ""),
        (INDEX | {SHARDS[0]: GOOD}, "bad", f"{SHARDS[1]} is missing"),
        (DEEPSPEED | RANK_1, "verified", ""),
        (DEEPSPEED | RANK_1 | {"adapter_model.safetensors": safetensors()}, "verified", ""),
        (DEEPSPEED | RANK_1 | {RANK_0: NAN_FILE}, "bad", "NaN"),
        (DEEPSPEED | RANK_1 | {MODEL_STATES: NAN_FILE}, "bad", "NaN"),
        ({"latest": b"global_step9", MODEL_STATES: FILE}, "unverified", "no optimizer file"),
        (DEEPSPEED, "bad", "1 of 2 ranks"),
        ({"latest": b"global_step9", "model.safetensors": GOOD}, "unverified", "is missing"),
        (DCP | METADATA | {SHARD_1: FILE + FILE}, "verified", ""),
        (DCP | METADATA | {SHARD_1: NAN_FILE + FILE}, "bad", "NaN"),
        (DCP | METADATA | {SHARD_1: FILE}, "bad", "cut short"),
        (DCP | METADATA, "bad", "__1_0.distcp is missing"),
        (DCP, "bad", ".metadata is missing"),
    ],
)
def test_each_form(tmp_path, files, integrity, words):
    found = verified(tmp_path, files)
    assert (found.integrity, words in found.reason) == (integrity, True), found


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F64"])
@pytest.mark.parametrize(("last", "integrity"), [(60000.0, "verified"), (math.nan, "bad")])
def test_nan_in_the_only_trained_tensor_of_many(tmp_path, dtype, last, integrity):
    tensors = {f"layer{n}": [0.1, -2.0] for n in range(500)} | {"head": [1.0, last]}
    assert (
        verified(tmp_path, {"model.safetensors": safetensors(dtype, **tensors)}).integrity
        == integrity
    )


@pytest.mark.parametrize(
    ("name", "whole"), [("model.safetensors", GOOD), ("pytorch_model.bin", FILE)]
)
def test_no_damage_raises(tmp_path, name, whole):
    rng = random.Random(0)
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        assert verified(tmp_path, {name: damaged[: rng.choice([None, 9, 40, -3])]}).integrity


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap(), 2))
    assert "no tensors" in verified(tmp_path, {}).reason
    assert not (tmp_path / "ran").exists()
