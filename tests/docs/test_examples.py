"""Run the Python examples and import the names that README.md and docs/*.md show."""

import pkgutil
import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

import nndvs
from nndvs.bundle.manifest import CONTRACT_METADATA_KEY
from nndvs.video import read_frames, to_rgb
from tests.cli.commands import run_cli_checked

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    f"{page}-{index}": textwrap.dedent(code)
    for page, text in PAGES.items()
    for index, code in enumerate(re.findall(r"^ *```(?:python|py)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL))
}
DOTTED_NAMES = sorted(
    {name for text in PAGES.values() for name in re.findall(r"(?<![\w./-])nndvs(?:\.\w+)+", text)}
    - {CONTRACT_METADATA_KEY}  # a key in a graph file, and no Python name
)
IMPORTS = sorted({line for text in PAGES.values() for line in re.findall(r"from nndvs\S* import \w+(?:, \w+)*", text)})
FRAME_COUNT = 21


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The files that the examples name."""
    directory = tmp_path_factory.mktemp("examples")
    (directory / "tests").mkdir()
    run_cli_checked("sample", "-o", directory / "tests/walk.mp4", "--seconds", FRAME_COUNT / 30)
    shutil.copy(directory / "tests/walk.mp4", directory / "in.mov")
    for name in ("app/assets/stabilizer", "out/bundle"):
        shutil.copytree(Path(nndvs.__file__).parent / "runtime/bundles/live", directory / name)
    return directory


def test_patterns_match_docs():
    assert "README.md-0" in EXAMPLES
    assert "nndvs.video" in DOTTED_NAMES
    assert "from nndvs import Stabilizer" in IMPORTS


def test_porting_page_shows_shaders_that_demo_runs():
    shaders = [(ROOT / "nndvs/demo/static" / name).read_text() for name in ("mesh.vert", "mesh.frag")]
    assert re.findall(r"```glsl\n(.*?)```", PAGES["porting.md"], re.DOTALL) == shaders


@pytest.mark.parametrize("name", DOTTED_NAMES)
def test_dotted_name_resolves(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("statement", IMPORTS)
def test_import_runs(statement):
    exec(statement, {})


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "example"))
    code = EXAMPLES[name]
    camera = [(to_rgb(frame), frame.timestamp_s) for frame in read_frames(Path("in.mov"))]
    shown_frames = []
    # The examples leave `frame`, `camera` and `show` to the reader.
    namespace = {"frame": camera[0][0], "camera": camera, "show": shown_frames.append}
    exec(compile(code, name, "exec"), namespace)
    for function_name in re.findall(r"^def (test_\w+)\(\)", code, re.MULTILINE):
        namespace[function_name]()

    if "show(" in code:
        assert np.shape(shown_frames) == (FRAME_COUNT, 360, 640, 3)
    if '"out.mp4"' in code:
        assert len(list(read_frames(Path("out.mp4")))) == FRAME_COUNT
