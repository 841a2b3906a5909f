import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from foundry_ext.checkpoint.load.reader import read_box
from foundry_ext.checkpoint.storage.catalog import Checkpoint
from foundry_ext.checkpoint.storage.manifest import FORMAT_VERSION, DamagedCheckpoint
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.errors import CheckpointError, TrainingError
from tests.support.checkpoints import contents, local_folder, names_in, opened, save_step, step_at


def test_rotation_keeps_the_newest_and_points_latest_at_it(tmp_path):
    for step in (1, 2, 10, 11):
        save_step(tmp_path, step, keep=2)
    assert names_in(tmp_path) == ["ba10", "ba11", "latest"]
    assert os.readlink(tmp_path / "latest") == "ba11"
    assert step_at(tmp_path) == step_at(tmp_path / "latest") == 11


def test_rotation_spares_whatever_is_not_this_runs_own(tmp_path):
    save_step(tmp_path, 1, run_id="another run")
    save_step(tmp_path, 2)
    shutil.copytree(tmp_path / "ba2", tmp_path / "best")
    (tmp_path / "ba2" / "notes.txt").write_text("mine")
    (tmp_path / "stock").mkdir()
    for file in (".metadata", "__0_0.distcp", "manifest.json"):
        (tmp_path / "stock" / file).write_text("not ours")

    save_step(tmp_path, 3, keep=1)

    assert [step_at(tmp_path / name) for name in ("ba1", "best", "ba3")] == [1, 2, 3]
    assert list(contents(tmp_path / "ba2").values()) == [b"mine"]
    assert len(contents(tmp_path / "stock")) == 3


def test_a_save_that_release_0_1_0_left_unfinished_is_cleared_away(tmp_path):
    (unfinished := tmp_path / "ba1.partial-0123abcd").mkdir()
    for file in (".started-by-foundry-ext", "__0_0.distcp", "state.json.tmp"):
        (unfinished / file).touch()
    save_step(tmp_path, 1)
    assert names_in(tmp_path) == ["ba1", "latest"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_taken_name_is_replaced_only_on_request(tmp_path, overwrite):
    save_step(tmp_path, 5, name="last", run_id="another run")
    save_step(tmp_path, 1, name="last", overwrite=overwrite)
    assert step_at(tmp_path / "last") == (1 if overwrite else 5)
    assert step_at(tmp_path / "latest") == step_at(tmp_path) == 1
    assert len(names_in(tmp_path)) == (2 if overwrite else 3)


def test_a_file_in_the_way_is_never_replaced(tmp_path):
    for name in ("ba1", "latest"):
        (tmp_path / name).write_text("mine")
    assert step_at(save_step(tmp_path, 1, overwrite=True)) == 1
    assert (tmp_path / "ba1").read_text() == (tmp_path / "latest").read_text() == "mine"


def test_names_may_have_folders(tmp_path):
    for step in (1, 2):
        save_step(tmp_path, step, name=f"ba{step}/rank0.pt", keep=1)
    assert names_in(tmp_path) == ["ba2", "latest"]
    assert step_at(tmp_path / "latest") == step_at(tmp_path) == 2


def test_a_save_folder_inside_another_keeps_its_checkpoints_to_itself(tmp_path):
    save_step(tmp_path / "inner", 7)
    save_step(tmp_path, 8, name="deep/ba8", keep=1)
    assert step_at(tmp_path / "inner") == 7
    shutil.rmtree(tmp_path / "deep")
    with pytest.raises(CheckpointError, match="There is no checkpoint"):
        step_at(tmp_path)


@pytest.mark.parametrize(("keep", "most_reads"), [(-1, 0), (2, 2)])
def test_a_save_reads_only_the_manifests_that_it_may_delete(tmp_path, monkeypatch, keep, most_reads):
    folder = local_folder(tmp_path, keep=keep)
    for step in range(1, 10):
        save_step(tmp_path, step, folder=folder)
    reads, read = [], Store.read
    monkeypatch.setattr(Store, "read", lambda store, name: reads.append(name) or read(store, name))
    monkeypatch.setattr(Store, "files", lambda *_: pytest.fail("the folder was listed"))
    save_step(tmp_path, 10, folder=folder)
    assert len(reads) == most_reads


def test_checkpoints_that_are_moved_or_replaced_during_a_run_are_neither_counted_nor_deleted(tmp_path):
    folder = local_folder(tmp_path, keep=3)
    for step in (1, 2, 3):
        save_step(tmp_path, step, folder=folder)
    (tmp_path / "ba3").rename(tmp_path / "best")
    shutil.rmtree(tmp_path / "ba2")
    Path(save_step(tmp_path / "elsewhere", 9, run_id="another run")).rename(tmp_path / "ba2")
    save_step(tmp_path, 4, folder=folder)
    assert "ba1" in names_in(tmp_path)
    for step in (5, 6):
        save_step(tmp_path, step, folder=folder)
    assert names_in(tmp_path) == ["ba2", "ba4", "ba5", "ba6", "best", "elsewhere", "latest"]


def test_rotation_keeps_what_a_rollback_needs_and_little_more(tmp_path):
    folder = local_folder(tmp_path, keep=1)
    folder.reach = 5
    for step in range(20):
        save_step(tmp_path, step, folder=folder)
        steps = sorted(int(name[2:]) for name in names_in(tmp_path) if name != "latest")
        assert len(steps) <= 3 and step - 10 <= steps[0] <= max(step - 5, 0)


def test_a_later_save_of_an_earlier_step_abandons_the_steps_after_it(tmp_path):
    for step in (2, 6, 2, 4):
        save_step(tmp_path, step)
    assert step_at(tmp_path) == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "last"])
def test_dying_before_any_file_operation_leaves_a_whole_checkpoint(tmp_path, name):
    """The process ends without any clean-up at the n-th change to the disk, for every n."""
    options = {"name": name, "keep": 1, "overwrite": name is not None}
    save_step(tmp_path / "before", 1, **options)
    survivors = []
    for fatal in itertools.count():
        root = shutil.copytree(tmp_path / "before", tmp_path / str(fatal), symlinks=True)
        if (child := os.fork()) == 0:
            changes = itertools.count()

            def die(event, arguments, changes=changes, fatal=fatal):
                writes = event == "open" and arguments[2] & os.O_CREAT
                edits = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.utime")
                if (writes or edits) and next(changes) == fatal:
                    os._exit(9)

            try:
                sys.addaudithook(die)
                save_step(root, 2, **options)
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, 9)
        survivors.append(step_at(root))
        save_step(root, 3, **options)
        assert {path.parts[0] for path in contents(root)} == {name or "ba3"}
        if code == 0:
            break
    assert survivors == sorted(survivors) and survivors.count(1) > 5 and survivors.count(2) > 5


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [truncate, flip_a_bit, os.unlink])
@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "state.json", "manifest.json", "assets/a.txt"])
def test_damage_is_named_and_skipped(tmp_path, file, harm):
    for step in (1, 2):
        save_step(tmp_path, step, assets={"a.txt": b"some text"})
    harm(tmp_path / "ba2" / file)
    with pytest.warns(UserWarning, match=f"ba2/{file}"):
        assert step_at(tmp_path) == 1
    with pytest.raises(DamagedCheckpoint, match=f"ba2/{file}"):
        step_at(tmp_path / "ba2")
    harm(tmp_path / "ba1" / file)
    with pytest.raises(DamagedCheckpoint, match="No checkpoint is whole"):
        step_at(tmp_path)


def test_a_newer_format_is_refused_and_not_skipped(tmp_path, monkeypatch):
    save_step(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr("foundry_ext.checkpoint.storage.manifest.FORMAT_VERSION", FORMAT_VERSION + 1)
        save_step(tmp_path / "elsewhere", 2)
    (tmp_path / "elsewhere" / "ba2").rename(tmp_path / "ba2")
    with pytest.raises(CheckpointError, match=r"format 2.*Upgrade"):
        step_at(tmp_path)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_weights_are_not_saved_and_rotate_nothing_away(tmp_path, value):
    save_step(tmp_path, 1)
    before = contents(tmp_path)
    with pytest.raises(TrainingError, match=r"step 2, model\.w is not finite"):
        save_step(tmp_path, 2, keep=1, model={"w": torch.tensor([1.0, value, 3.0])})
    assert contents(tmp_path) == before


def test_an_opened_checkpoint_can_be_read_after_its_run_has_rotated_it_away(tmp_path):
    save_step(tmp_path, 1, keep=1)
    saved = opened(tmp_path)
    save_step(tmp_path, 2, keep=1)
    assert not (tmp_path / "ba1").exists() and (read_box(saved.state["model"]["w"]) == 1).all()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["", "latest"])
def test_a_checkpoint_that_is_rotated_away_as_it_is_opened_gives_way_to_the_next(tmp_path, monkeypatch, name):
    def rotate_first(entry, ranks):
        monkeypatch.undo()
        save_step(tmp_path, 2, keep=1)
        entry.verify(ranks)

    save_step(tmp_path, 1, keep=1)
    monkeypatch.setattr(Checkpoint, "verify", rotate_first)
    assert step_at(tmp_path / name) == 2
