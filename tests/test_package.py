"""Tests of the built wheel with only its core dependencies."""

import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MISSING_EXTRA_ERROR = "Error: This needs the {extra} extra: pip install 'atmem-sdk[{extra}]'\n"
# Each distribution that only an extra installs, with its top-level module.
OPTIONAL_MODULES = {
    "datasets": "datasets",
    "fastapi": "fastapi",
    "filelock": "filelock",
    "font-font-awesome": "font_font_awesome",
    "fontpkg-roboto": "fontpkg_roboto",
    "jinja2": "jinja2",
    "langchain": "langchain",
    "langgraph": "langgraph",
    "mcp": "mcp",
    "miniwob": "miniwob",
    "numpy": "numpy",
    "opentelemetry-instrumentation": "opentelemetry",
    "pillow": "PIL",
    "playwright": "playwright",
    "psycopg": "psycopg",
    "python-calamine": "python_calamine",
    "torch": "torch",
    "transformers": "transformers",
    "uvicorn": "uvicorn",
}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Build the wheel and return the directory into which it was extracted."""
    build_directory = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", build_directory]
    subprocess.run(command, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(build_directory.glob("*.whl"))) as wheel:
        wheel.extractall(build_directory / "site")
    return build_directory / "site"


@pytest.fixture
def run_without_extras(site_directory, tmp_path):
    """Return a function that runs the wheel's command with `OPTIONAL_MODULES` unimportable."""

    def run_command(arguments):
        program = (
            f"import sys; sys.path.insert(0, {str(site_directory)!r}); "
            f"sys.modules.update(dict.fromkeys({list(OPTIONAL_MODULES.values())!r})); "
            "import atmem_sdk.cli.main as cli; "
            "assert cli.__file__.startswith(sys.path[0]); cli.main()"
        )
        command = [sys.executable, "-c", program, *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run_command


def test_core_dependencies_exclude_optional_distributions():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    assert names & OPTIONAL_MODULES.keys() == set()


@pytest.mark.parametrize("arguments", ["--help", "demo", "process --help"])
def test_command_runs_without_extras(run_without_extras, arguments):
    result = run_without_extras(arguments)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("tasks list --db postgresql://127.0.0.1/db", "postgres"),
        ("tasks import invoices.xlsx --task march", "xlsx"),
        ("run --env miniwob:click-test --policy social-media", "miniwob"),
        ("run --env android-world:Task --policy reference", "devices"),
        ("run --env mobile-world:Task --policy reference", "devices"),
        ("eval --suite datascope --policy reference", "datascope"),
        ("phone AddTask:V1", "datascope"),
        ("synth --out data", "datascope"),
        ("mcp", "mcp"),
        ("serve", "server"),
        ("proxy --upstream http://127.0.0.1:1", "server"),
        ("train check --tiny", "train"),
    ],
)
def test_error_names_missing_extra(run_without_extras, tmp_path, arguments, extra):
    (tmp_path / "invoices.xlsx").write_bytes(b"PK\3\4")
    assert run_without_extras(arguments).stderr == MISSING_EXTRA_ERROR.format(extra=extra)


def test_phone_screenshot_error_names_datascope_extra(run_without_extras, tmp_path):
    (tmp_path / "screenshot_policy.py").write_text(
        "from atmem_sdk.agent import ObservationConfig\n"
        "class Policy: sight, reply = ObservationConfig(screenshot=True), None"
    )
    result = run_without_extras("run --env datascope:AddTask:V1 --policy screenshot_policy:Policy")
    assert result.stderr.endswith(MISSING_EXTRA_ERROR.format(extra="datascope"))
