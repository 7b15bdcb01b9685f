"""An output is no more readable than its inputs."""

import os
import stat
import struct

import pytest

from nndvs.files import atomic_write
from tests.video.media import copy_planes, make_video


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def source(tmp_path):
    return make_video(tmp_path / "in.mp4", count=3, tags={"location": "+48.8577+002.2950/"})


@pytest.mark.parametrize("compare", [False, True])
@pytest.mark.parametrize(
    ("input_mode", "expected_mode"),
    [(0o600, 0o600), (0o640, 0o640), (0o604, 0o604), (0o400, 0o600), (0o444, 0o644), (0o777, 0o644)],
)
def test_output_mode_follows_input_mode(source, rewrite, input_mode, expected_mode, compare):
    source.chmod(input_mode)
    assert get_mode(rewrite(source, compare=compare)[0]) == expected_mode


def test_umask_applies_to_world_readable_input(source, rewrite):
    os.umask(0o077)
    assert get_mode(rewrite(source)[0]) == 0o600


@pytest.mark.parametrize(("input_mode", "replaced_mode"), [(0o600, 0o666), (0o644, 0o600)])
def test_replacement_takes_stricter_mode(source, rewrite, input_mode, replaced_mode):
    rewrite(source)[0].chmod(replaced_mode)
    source.chmod(input_mode)
    assert get_mode(rewrite(source, force=True)[0]) == 0o600


def test_symlink_input_uses_target_mode(tmp_path, source, rewrite):
    source.chmod(0o600)
    (tmp_path / "link.mp4").symlink_to(source)
    assert get_mode(rewrite(tmp_path / "link.mp4")[0]) == 0o600


@pytest.mark.parametrize(("input_mode", "expected_mode"), [(0o640, 0o600), (0o604, 0o600), (0o644, 0o644)])
def test_different_group_gains_no_access(source, rewrite, input_mode, expected_mode):
    group_ids = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {source.stat().st_gid}
    if not group_ids:
        pytest.skip("The user belongs to one group only.")
    os.chown(source, -1, group_ids.pop())
    source.chmod(input_mode)
    assert get_mode(rewrite(source)[0]) == expected_mode


def test_acl_mask_is_not_group_access(source, rewrite):
    # user::rw-, user:<uid>:r--, group::---, mask::r--, other::---. stat reports mode 640.
    entries = [(1, 6, -1), (2, 4, os.getuid()), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(source, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("The file system has no POSIX ACLs.")
    assert get_mode(source) == 0o640
    assert get_mode(rewrite(source)[0]) == 0o600


def test_temporary_directory_is_private(tmp_path, source, rewrite):
    modes = []

    def record_modes(frames):
        modes.extend(map(get_mode, tmp_path.glob(".nndvs-*")))
        return copy_planes(frames)

    rewrite(source, transform=record_modes)
    assert modes == [0o700]


def test_directory_output_takes_strictest_input(tmp_path, source):
    private_input = tmp_path / "private"
    private_input.touch(0o640)
    with atomic_write(tmp_path / "dataset", [source, private_input]) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "0.npy").touch()
    assert (get_mode(tmp_path / "dataset"), get_mode(tmp_path / "dataset/0.npy")) == (0o750, 0o640)
