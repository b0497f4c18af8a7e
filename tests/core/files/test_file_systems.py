"""Saving where the system lacks or refuses a call, and beside other writers."""

import errno
import os
import stat
import tempfile
from pathlib import Path

import pytest
import torch
from systems import in_fork, is_mapped, needs_linux, needs_posix

from tdinterop import TensorDict, load, save_batches
from tdinterop._files import saving

WRITERS = {
    "save": lambda td, path: td.save(path),
    "memmap": lambda td, path: td.memmap(path),
    "memmap_": lambda td, path: td.memmap_(path),
    "memmap_like": lambda td, path: td.memmap_like(path).update_(td),
    "save_batches": lambda td, path: save_batches(td.split(1), path, progress=False),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
needs_root = pytest.mark.skipif(
    os.name != "posix" or os.getuid() != 0, reason="only root can act as other users"
)
USER, OTHER_USER, TEAM = 54321, 54322, 54323


def filled(number):
    return TensorDict(x=torch.full((2,), number), batch_size=[2])


def read(path):
    return load(path)["x"].tolist()


@pytest.fixture
def path(tmp_path):
    filled(0).save(tmp_path / "file")
    return tmp_path / "file"


@pytest.fixture
def public_path():
    """Other users cannot enter pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        filled(0).save(Path(folder, "file"))
        yield Path(folder, "file")


def refuse(monkeypatch, name, number, when=lambda *args: True):
    real = getattr(os, name, None)

    def call(*args):
        if when(*args):
            raise OSError(number, os.strerror(number))
        return real(*args)

    monkeypatch.setattr(os, name, call, raising=False)


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def leave_root():
    if os.getuid() == 0:
        os.setgroups([TEAM])
        os.setgid(USER)
        os.setuid(USER)


@each_writer
@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM])
def test_a_save_works_without_the_calls_that_a_mount_may_lack(write, number, path, monkeypatch):
    for name in ("fsync", "chmod", "chown", "posix_fallocate"):
        refuse(monkeypatch, name, number)
    write(filled(1), path)
    assert read(path) == [1, 1]
    assert os.listdir(path.parent) == ["file"]


@needs_linux
def test_a_save_works_in_a_folder_that_cannot_be_listed(public_path):
    public_path.chmod(0o666)
    public_path.parent.chmod(0o333)
    in_fork(lambda: (leave_root(), filled(1).save(public_path)))
    public_path.parent.chmod(0o700)
    assert read(public_path) == [1, 1]


@pytest.mark.parametrize(
    ("name", "number"),
    [("fsync", errno.EIO), ("fsync", errno.ENOSPC), ("posix_fallocate", errno.ENOSPC)],
)
def test_a_full_or_failing_disk_is_an_error_and_leaves_the_old_file(
    name, number, path, monkeypatch
):
    before = path.read_bytes()
    refuse(monkeypatch, name, number)
    with pytest.raises(OSError, match=os.strerror(number)):
        filled(1).expand(3, 2).memmap_like(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == ["file"]


@needs_posix
def test_a_disk_that_fails_to_store_the_new_name_is_an_error(path, monkeypatch):
    refuse(monkeypatch, "fsync", errno.EIO, is_folder)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        filled(1).save(path)


def test_space_that_cannot_be_reserved_is_filled(tmp_path, monkeypatch):
    td = TensorDict(x=torch.ones(2, 3000), y=torch.ones(2, 0), s=["a", "b"], batch_size=[2])
    td.memmap_like(tmp_path / "reserved")
    refuse(monkeypatch, "posix_fallocate", errno.ENOTSUP)
    monkeypatch.setattr(saving, "_BLOCK", 7000)
    td.memmap_like(tmp_path / "filled")
    assert (tmp_path / "filled").read_bytes() == (tmp_path / "reserved").read_bytes()


@needs_posix
def test_a_private_file_stays_private_where_modes_cannot_be_set(path, monkeypatch):
    path.chmod(0o600)
    refuse(monkeypatch, "chmod", errno.EPERM)
    filled(1).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@needs_linux
@each_writer
def test_a_write_protected_file_is_refused_before_anything_changes(write, public_path):
    public_path.chmod(0o444)
    changed = public_path.parent.stat().st_mtime_ns
    with pytest.raises(PermissionError, match=f"{public_path} is write-protected"):
        in_fork(lambda: (leave_root(), write(filled(1), public_path)))
    assert read(public_path) == [0, 0]
    assert public_path.parent.stat().st_mtime_ns == changed


@needs_root
@each_writer
def test_root_keeps_the_owner_the_group_and_the_mode(write, path):
    os.chown(path, USER, TEAM)
    path.chmod(0o664)
    write(filled(1), path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (USER, TEAM, 0o664)


@needs_linux
@needs_root
def test_a_member_of_the_group_keeps_the_group(public_path):
    os.chown(public_path, OTHER_USER, TEAM)
    public_path.chmod(0o664)
    in_fork(lambda: (leave_root(), filled(1).save(public_path)))
    status = public_path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (USER, TEAM, 0o664)


@needs_linux
@pytest.mark.parametrize("writer", [*WRITERS, "a stream that turns ragged"])
def test_nothing_is_renamed_or_deleted_while_open_or_mapped(writer, path, monkeypatch):
    """As Windows demands."""
    touched = []

    def strict(call):
        def checked(*names, dir_fd=None):
            folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            held = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            for name in (os.path.join(folder, name) for name in names):
                touched.append(name)
                assert not is_mapped(name)
                assert name not in held
            call(*(os.path.join(folder, name) for name in names))

        return checked

    def ragged_stream(td, path):
        rows = [td[:1].set("r", torch.ones(1, n)).set("s", ["a"]) for n in (1, 2)]
        save_batches(rows, path, progress=False)

    monkeypatch.setattr(saving, "_RENAMES_OPEN_FILES", False)
    for name in ("replace", "unlink", "remove"):
        monkeypatch.setattr(os, name, strict(getattr(os, name)))
    WRITERS.get(writer, ragged_stream)(filled(1), path)
    assert str(path) in touched
    assert read(path) == [1, 1]


@pytest.fixture
def overtaken(path, monkeypatch):
    """Another rank saves to the path as soon as we have."""
    replace = os.replace

    def replace_twice(source, target):
        replace(source, target)
        monkeypatch.setattr(os, "replace", replace)
        filled(2).save(path)

    monkeypatch.setattr(os, "replace", replace_twice)
    return path


@needs_posix
@pytest.mark.parametrize(("method", "number"), [("memmap", 1), ("memmap_", 1), ("memmap_like", 0)])
def test_memmap_returns_its_own_data_beside_another_writer(method, number, overtaken):
    td = getattr(filled(1), method)(overtaken)
    assert (td["x"].tolist(), read(overtaken)) == ([number] * 2, [2, 2])
    with pytest.raises(RuntimeError, match="has been replaced"):
        td.zero_()


def test_where_open_files_cannot_be_renamed_another_writer_is_an_error(overtaken, monkeypatch):
    monkeypatch.setattr(saving, "_RENAMES_OPEN_FILES", False)
    with pytest.raises(ValueError, match="memmap: another writer"):
        filled(1).memmap(overtaken)


def test_an_entry_that_cannot_be_stored_is_reported_under_the_users_call(path):
    with pytest.raises(TypeError, match="memmap_like: entry 'odd'"):
        TensorDict(odd=slice(1)).memmap_like(path)
    assert os.listdir(path.parent) == ["file"]
