import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from nndvs.demo.lan import get_lan_addresses
from nndvs.demo.ort_web import get_ort_web_files
from nndvs.errors import DependencyError, NndvsError
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.video import write_video
from tests.demo.harness import (
    NO_BROWSER,
    PHONE_CONTEXT_OPTIONS,
    find_chromium,
    generate_jittered_frames,
    launch_chromium,
    start_server,
    write_y4m,
)
from tests.requirements import require

# Only a failing test reaches this timeout.
TIMEOUT_MS = 240_000
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="session")
def ort_web():
    try:
        return get_ort_web_files()
    except DependencyError as error:
        require(False, str(error))


@pytest.fixture(scope="session")
def portrait_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "<b>portrait & jittered.mp4"
    write_video(path, generate_jittered_frames(300, 180, 320), 30)
    return path


@pytest.fixture(scope="module")
def default_server(ort_web):
    """A server with the shipped bundles."""
    with start_server() as server:
        yield server


@pytest.fixture(scope="module")
def lan_server(ort_web):
    """A server started with --lan. Tests connect to it only through loopback."""
    try:
        get_lan_addresses()
    except NndvsError as error:
        pytest.skip(str(error))
    with start_server("--lan") as server:
        yield server


@pytest.fixture(scope="module")
def custom_bundle(tmp_path_factory):
    """A copy of the shipped live bundle, with one file that its manifest does not list."""
    path = tmp_path_factory.mktemp("demo") / "bundle"
    shutil.copytree(SHIPPED_BUNDLES / "live", path, ignore=shutil.ignore_patterns("phones"))
    (path / "notes.txt").write_text("private")
    return path


@pytest.fixture
def environment_without_npm(tmp_path):
    """Environment variables for a computer with no npm and an empty cache."""
    return {"PATH": str(tmp_path), "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}


# Playwright occupies this thread's event loop, so it must stop before another module's tests run.
@pytest.fixture(scope="module")
def playwright():
    require(find_chromium(), NO_BROWSER)
    with sync_playwright() as driver:
        yield driver


@pytest.fixture(scope="module")
def browser(playwright, tmp_path_factory):
    camera_file = write_y4m(tmp_path_factory.mktemp("camera") / "camera.y4m", generate_jittered_frames(90, 320, 180))
    with launch_chromium(playwright, camera_file) as chromium:
        yield chromium


@pytest.fixture
def open_page(browser):
    """Open a server's page in a phone's viewport. The test fails on an uncaught error or a request to another host."""
    contexts = []
    errors = []

    def open_server_page(
        server, *, browser=browser, permissions=("camera",), init_script=None, before_load=None, path=""
    ):
        context = browser.new_context(**PHONE_CONTEXT_OPTIONS, ignore_https_errors=True)
        contexts.append(context)
        context.set_default_timeout(TIMEOUT_MS)
        context.grant_permissions(permissions)
        page = context.new_page()
        allowed_prefixes = (server.url, f"blob:{server.origin}/")
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        if init_script:
            page.add_init_script(init_script)
        if before_load:
            before_load(page)
        page.goto(server.url + path)
        return page

    yield open_server_page
    for context in contexts:
        context.close()
    assert not errors
