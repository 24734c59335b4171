import errno
import json
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import pytest

from watcher.checkpoints import rollback
from watcher.checkpoints.keep import hold, keep, let_go, release
from watcher.files.kept import MANIFEST, kept_checkpoints
from watcher.model.action import ActionError, CheckpointGoneError, Keep, NoRoomError
from watcher.model.snapshot import KEPT_FOLDER, STATE_FILE, Checkpoint, Snapshot

FILES = ("model.safetensors", "global_step/shard \udcff.pt", STATE_FILE)
LONG_AGO = 1_700_000_000


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def save(run, step, at=None, text="healthy"):
    """Writes in place, as Trainer does."""
    folder, at = run / f"checkpoint-{step}", at or LONG_AGO + step
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (at, at))
    return Checkpoint(str(folder), step, at)


def kept_steps(run):
    return [each.step for each in kept_checkpoints(str(run))]


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_kept_checkpoint_takes_no_space_and_outlives_rotation(run):
    checkpoint = save(run, 50)
    copy = Path(keep(str(run), checkpoint))
    assert all((copy / name).samefile(Path(checkpoint.path, name)) for name in FILES)
    shutil.rmtree(checkpoint.path)
    assert kept_checkpoints(str(run)) == [Checkpoint(str(copy), 50, checkpoint.written_at, True)]
    assert [(copy / name).read_text() for name in FILES] == ["healthy"] * 3
    assert list(run.glob("checkpoint-*")) == []


def test_keeping_again_changes_nothing(run):
    checkpoint = save(run, 50)
    copy = keep(str(run), checkpoint)
    made = os.stat(f"{copy}/{MANIFEST}")
    assert keep(str(run), checkpoint) == copy
    shutil.rmtree(checkpoint.path)
    assert keep(str(run), checkpoint) == copy
    assert keep(str(run), kept_checkpoints(str(run))[0]) == copy
    assert os.stat(f"{copy}/{MANIFEST}").st_ctime_ns == made.st_ctime_ns


def held(run, *checkpoints, **options):
    options = {"judged_until": time.time(), **options}
    action = Keep(run=str(run), watch="", name="", checkpoints=list(checkpoints), **options)
    hold(action)
    return action


def test_only_the_named_are_held_and_those_of_saves_that_were_not_judged(run):
    saves = [save(run, step) for step in range(1, 5)]
    held(run, *saves)
    held(run, saves[1], judged_until=saves[2].written_at)
    assert kept_steps(run) == [2, 4]
    assert len(list(run.glob("checkpoint-*/model.safetensors"))) == 4


def test_a_watcher_that_stops_leaves_only_what_a_fault_may_need(run):
    saves = [save(run, step) for step in range(1, 4)]
    action = held(run, *saves, protect=[saves[0].path])
    shutil.rmtree(saves[1].path)
    let_go(action)
    assert kept_steps(run) == [1, 2]


def test_a_copy_is_given_up_only_if_it_takes_the_room_of_the_next_save(run):
    checkpoint = save(run, 50)
    with open(run / "checkpoint-50/optimizer.pt", "wb") as sparse:
        sparse.truncate(shutil.disk_usage(run).free)
    options = {"protect": [checkpoint.path], "saves_again": True}
    held(run, checkpoint, **options)
    shutil.rmtree(checkpoint.path)
    held(run, checkpoint, protect=[checkpoint.path])
    assert kept_steps(run) == [50]
    with pytest.raises(NoRoomError, match=r"gave up .* step 50"):
        held(run, checkpoint, **options)
    assert tree(run) == []


def test_relative_symlinks_lead_to_the_same_files_in_a_copy_and_after_a_rollback(run):
    checkpoint = save(run, 50)
    (run / "vocab").write_text("shared")
    links = {"vocab": "../vocab", "global_step/vocab": "../../vocab", "own": "model.safetensors"}
    for name, target in links.items():
        Path(checkpoint.path, name).symlink_to(target)
    copy = Path(keep(str(run), checkpoint))
    shutil.rmtree(checkpoint.path)
    assert [(copy / name).read_text() for name in links] == ["shared", "shared", "healthy"]
    rollback.carry_out(rollback.plan(str(run), Snapshot(), kept_checkpoints(str(run))[0]))
    assert {name: os.readlink(Path(checkpoint.path, name)) for name in links} == links


def test_a_copy_of_the_earlier_releases_is_found(run):
    manifest = Path(keep(str(run), save(run, 50)), MANIFEST)
    stored = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({key: stored[key] for key in ("step", "written_at", "files")}))
    assert kept_steps(run) == [50]


def test_a_copy_that_a_resume_rewrote_is_withdrawn_then_replaced(run):
    first = save(run, 50)
    keep(str(run), first)
    (run / "checkpoint-50/model.safetensors").write_text("rewrite")  # of the same size
    assert kept_steps(run) == []
    second = save(run, 50, at=LONG_AGO + 999, text="second attempt")
    with pytest.raises(CheckpointGoneError, match="deleted or rewritten"):
        keep(str(run), first)
    copy = keep(str(run), second)
    assert kept_checkpoints(str(run)) == [Checkpoint(copy, 50, second.written_at, True)]


def test_a_file_that_another_rank_adds_late_is_linked_too(run):
    checkpoint = save(run, 50)
    keep(str(run), checkpoint)
    (run / "checkpoint-50/rng_state_1.pth").write_text("late")
    assert Path(keep(str(run), checkpoint), "rng_state_1.pth").read_text() == "late"


def test_a_vanished_checkpoint_is_said_so_and_leaves_nothing(run):
    checkpoint = save(run, 50)
    shutil.rmtree(checkpoint.path)
    with pytest.raises(CheckpointGoneError):
        keep(str(run), checkpoint)
    assert tree(run) == []


def test_a_checkpoint_that_rotation_has_half_deleted_is_not_kept(run):
    checkpoint = save(run, 50)
    (run / "checkpoint-50/model.safetensors").unlink()
    os.utime(checkpoint.path, (time.time() + 5,) * 2)  # a save interval after it was written
    with pytest.raises(CheckpointGoneError):
        keep(str(run), checkpoint)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (errno.EPERM, "protected_hardlinks"),
        (errno.EOPNOTSUPP, "no hard links"),
        (errno.EROFS, "ReadWritePaths"),
        (errno.EDQUOT, "quota"),
    ],
)
def test_where_links_are_impossible_it_says_why_and_leaves_nothing(run, monkeypatch, code, reason):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    checkpoint = save(run, 50)
    before = tree(run)
    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(ActionError, match=reason):
        keep(str(run), checkpoint)
    assert tree(run) == before


def test_release_leaves_the_run_as_it_was(run):
    checkpoints = [save(run, 1), save(run, 2)]
    before = tree(run)
    for checkpoint in checkpoints:
        keep(str(run), checkpoint)
    release(str(run))
    release(str(run))
    assert tree(run) == before


def test_release_deletes_nothing_that_watcher_did_not_make(run):
    copy = Path(keep(str(run), save(run, 1)))
    (copy / "notes.txt").write_text("mine")
    (run / KEPT_FOLDER / "checkpoint-7").mkdir()
    (run / KEPT_FOLDER / "checkpoint-7/model.safetensors").write_text("mine")
    release(str(run))
    assert tree(run / KEPT_FOLDER) == [
        "checkpoint-1",
        "checkpoint-1/notes.txt",
        "checkpoint-7",
        "checkpoint-7/model.safetensors",
    ]


def test_no_symlink_or_edited_manifest_leads_outside(run, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "data").write_text("mine")
    checkpoint = save(run, 1)
    Path(checkpoint.path, "linked").symlink_to(outside)
    copy = Path(keep(str(run), checkpoint))
    assert (copy / "linked").is_symlink()
    assert (outside / "data").stat().st_nlink == 1
    manifest = json.loads((copy / MANIFEST).read_text())
    for path in ("../../../outside/data", f"{outside}/data", "linked/data"):
        manifest["files"][path] = [4, 0]
    (copy / MANIFEST).write_text(json.dumps(manifest))
    release(str(run))
    assert tree(outside) == ["data"]


def test_a_symlink_in_place_of_the_kept_folder_is_refused(run, tmp_path):
    other = tmp_path / "other"
    keep(str(other), save(other, 1))
    (run / KEPT_FOLDER).symlink_to(other / KEPT_FOLDER)
    with pytest.raises(ActionError, match="symlink"):
        keep(str(run), save(run, 2))
    release(str(run))
    assert (kept_steps(run), kept_steps(other)) == ([], [1])


def test_what_a_killed_watcher_left_half_made_is_cleared(run):
    staging = run / KEPT_FOLDER / ".staging-0"
    os.rename(keep(str(run), save(run, 1)), staging)
    assert kept_steps(run) == []
    os.utime(staging, (LONG_AGO, LONG_AGO))
    held(run, save(run, 2))
    assert os.listdir(run / KEPT_FOLDER) == ["checkpoint-2"]


def test_two_watchers_can_keep_the_same_checkpoints(run):
    for step in range(1, 30):
        checkpoint, results = save(run, step), []

        def work(checkpoint=checkpoint, results=results):
            results.append(keep(str(run), checkpoint))

        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(results) == 2
        assert kept_steps(run)[-1] == step


def test_the_copy_of_a_quicker_watcher_stays_in_place(run, monkeypatch):
    checkpoint, theirs = save(run, 50), []

    def link_after_the_other_watcher(*arguments, **options):
        monkeypatch.undo()
        theirs.append(os.stat(keep(str(run), checkpoint)))
        os.link(*arguments, **options)

    monkeypatch.setattr(os, "link", link_after_the_other_watcher)
    assert os.path.samestat(os.stat(keep(str(run), checkpoint)), theirs[0])
    assert os.listdir(run / KEPT_FOLDER) == ["checkpoint-50"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_a_copy_made_by_root_belongs_to_the_owner_of_the_run(run):
    checkpoint = save(run, 1)
    for folder in (run, checkpoint.path):
        os.chown(folder, 4321, 4321)
        os.chmod(folder, 0o750)
    copy = Path(keep(str(run), checkpoint))
    for folder in (copy, copy.parent):
        assert (folder.stat().st_uid, folder.stat().st_mode & 0o777) == (4321, 0o750)


@pytest.mark.parametrize(
    "damage", [b"", b"\xff\x00", b"[]", b"{}", b"[" * 5000, None], ids=range(6)
)
def test_a_damaged_manifest_hides_only_its_own_copy(run, damage):
    manifest = Path(keep(str(run), save(run, 1)), MANIFEST)
    keep(str(run), save(run, 2))
    manifest.unlink()
    os.mkfifo(manifest) if damage is None else manifest.write_bytes(damage)
    assert kept_steps(run) == [2]


def test_a_copy_that_lost_a_file_is_not_offered(run):
    Path(keep(str(run), save(run, 1)), FILES[1]).unlink()
    assert kept_steps(run) == []
    assert kept_steps(run / "absent") == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_the_owner_can_read_and_delete_what_another_user_kept():
    owner, watchers_user, team = 61001, 61002, 61000

    def succeeds(user, work):
        if (pid := os.fork()) == 0:
            try:
                os.setgroups([team])
                os.setgid(user)
                os.setuid(user)
                os.umask(0o077)  # as under the system unit
                work()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1] == 0

    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        run = Path(folder)
        checkpoint = save(run, 50)
        for path in (run, *run.rglob("*")):
            os.chown(path, owner, team)
            path.chmod(0o770 if path == run else 0o750 if path.is_dir() else 0o660)
        assert succeeds(watchers_user, lambda: keep(folder, checkpoint))
        copy = run / KEPT_FOLDER / "checkpoint-50"
        assert succeeds(owner, lambda: [(copy / name).read_text() for name in (*FILES, MANIFEST)])
        assert succeeds(owner, lambda: shutil.rmtree(run / KEPT_FOLDER))
