import shutil
from pathlib import Path

import pytest

from tests.compatibility.cases import write_clips


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    for archive in Path(__file__).with_name("fixtures").glob("*.tar.xz"):
        shutil.unpack_archive(archive, directory, filter="data")
    write_clips(directory)
    return directory


@pytest.fixture(autouse=True)
def enter_release_directory(release_directory, monkeypatch):
    """Tests read the release's files by relative path, and write only to `tmp_path`."""
    monkeypatch.chdir(release_directory)
