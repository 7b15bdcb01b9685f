import sys
import tomllib

import pytest

from nndvs.cli.main import export_main, main


@pytest.mark.parametrize("entry_point", [main, export_main])
def test_version_prints_project_version(entry_point, pytestconfig, monkeypatch, capsys):
    expected = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]["version"]
    monkeypatch.setattr(sys, "argv", ["nndvs", "--version"])
    with pytest.raises(SystemExit) as exit_info:
        entry_point()
    assert exit_info.value.code == 0
    assert capsys.readouterr().out == f"nndvs {expected}\n"
