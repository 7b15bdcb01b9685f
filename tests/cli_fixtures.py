"""Fixtures that run commands in process and open their HTML reports."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from nndvs.cli.main import app
from tests.requirements import require


@pytest.fixture
def cli():
    """Run a command in this process, where torch is already imported. An NndvsError is the result's `exception`."""
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def cli_json(cli):
    """Run a command with --json, assert that it succeeds, and return its parsed output."""

    def run_command(*arguments):
        result = cli(*arguments, "--json")
        assert result.exit_code == 0, repr(result.exception)
        return json.loads(result.stdout)

    return run_command


@pytest.fixture
def copy_of(tmp_path):
    """Copy a shared bundle to `tmp_path`, so that a test can modify it."""
    return lambda bundle, name="copy": shutil.copytree(bundle, tmp_path / name)


@pytest.fixture(scope="module")
def open_report():
    """Open a report in Chromium, and assert that it renders its plots and requests no other resource."""
    from playwright.sync_api import sync_playwright

    from tests.demo.harness import NO_BROWSER, find_chromium, launch_chromium

    require(find_chromium(), NO_BROWSER)
    with sync_playwright() as driver, launch_chromium(driver, None) as browser:

        def open_page(path):
            page = browser.new_page()
            urls = []
            page.on("request", lambda request: urls.append(request.url))
            page.goto(path.as_uri())
            assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
            assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 500)")
            return page

        yield open_page
