import asyncio
import shlex
import tempfile

import pytest

NO_TELEMETRY_VARIABLES = {
    "ANONYMIZED_TELEMETRY": "false",
    "BH_UPDATE_CHECK": "0",
    "BROWSER_USE_NO_UPDATE_CHECK": "1",
    "BROWSER_USE_AUTO_LOGIN": "0",
    "BROWSER_USE_SETUP_LOGGING": "false",
}
LOOPBACK_ONLY_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture(scope="module")
def offline_chromium(chromium, tmp_path_factory, pytestconfig):
    """The path of a Chromium that reaches only loopback, with browser-use's telemetry off."""
    launcher_path = tmp_path_factory.mktemp("browser") / "chromium"
    launcher_path.write_text(
        f'#!/bin/sh\nexec {shlex.join([chromium, *LOOPBACK_ONLY_FLAGS])} "$@"\n'
    )
    launcher_path.chmod(0o755)
    # The harness keeps a Unix socket under the home directory, so that path must be short. It
    # reads the path once, so every test module in a process must use the same one.
    if not hasattr(pytestconfig, "browser_home"):
        pytestconfig.browser_home = tempfile.TemporaryDirectory()
        pytestconfig.add_cleanup(pytestconfig.browser_home.cleanup)
    home = pytestconfig.browser_home.name
    with pytest.MonkeyPatch.context() as patch:
        path_variables = {
            "HOME": home,
            "XDG_CONFIG_HOME": home,
            "ATMEM_CHROMIUM": str(launcher_path),
        }
        for name, value in (NO_TELEMETRY_VARIABLES | path_variables).items():
            patch.setenv(name, value)
        pytest.importorskip("browser_use")
        from browser_harness import _ipc

        # browser-use 1.0.12 calls this, which browser-harness 0.1.13 does not have yet.
        patch.setattr(_ipc, "owner", lambda: "default", raising=False)
        yield str(launcher_path)


@pytest.fixture(scope="module")
def browser(offline_chromium):
    """One browser for many agents, and the function that runs a coroutine in its event loop."""
    from browser_use import Browser

    browser = Browser("chromium", headless=True, executable_path=offline_chromium, keep_alive=True)
    with asyncio.Runner() as runner:
        yield browser, runner.run
        runner.run(browser.stop())
