import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from nndvs.backends.installation import get_engines_directory
from tests.export_cache import get_bundle
from tests.requirements import require

pytest_plugins = ["tests.cli_fixtures"]

# A process caches conversions and quantization plans, which take minutes, so these modules run on one worker.
EXPORT_MODULES = ("test_bundles.py", "test_export.py", "test_calibration.py")

gc.set_threshold(50_000)  # as in the command-line entry point


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Assign xdist groups, and order them so that two workers finish together.

    The export group is the longest, so it starts first. The other modules that use exported bundles run last, when
    the cache is full: earlier, they would wait for its locks or repeat its conversions.
    """
    modules_using_bundles = {item.path for item in items if "bundles" in getattr(item, "fixturenames", ())}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("export" if item.path.name in EXPORT_MODULES else item.path.stem))
    items.sort(key=lambda item: 0 if item.path.name in EXPORT_MODULES else 1 + (item.path in modules_using_bundles))


@pytest.fixture(scope="session")
def bundles() -> Callable[..., Path]:
    """`bundles(format, precision, lookahead, smoother)` returns the path of a cached export. Copy it to modify it."""
    return get_bundle


@pytest.fixture(scope="session")
def clips() -> Path:
    """The directory of real clips, which contains train/, eval/, stable/ and formats/."""
    require(os.environ.get("NNDVS_CLIPS"), "NNDVS_CLIPS must name a directory of real clips")
    return Path(os.environ["NNDVS_CLIPS"]).resolve()


def redirect_data_directory(monkeypatch: pytest.MonkeyPatch, directory: Path) -> Path:
    monkeypatch.setenv("NNDVS_ENGINES", str(get_engines_directory()))  # the default is in the data directory
    monkeypatch.setenv("XDG_DATA_HOME", str(directory))  # platformdirs reads it on macOS too
    return directory


@pytest.fixture(scope="module", autouse=True)
def module_data_directory(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """Isolate a module's tests and shared servers from the real user data directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield redirect_data_directory(monkeypatch, tmp_path_factory.mktemp("data"))


@pytest.fixture
def data_directory(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty user data directory for one test."""
    return redirect_data_directory(monkeypatch, tmp_path_factory.mktemp("data"))
