"""Runs every file in examples/, except those that another test runs with a scripted model."""

import pytest

from .blocks import ROOT

TEST_FILE_BY_EXAMPLE = {
    "android_benchmark.py": "adapters/devices/test_commands.py",
    "browser_use_agent.py": "adapters/browser_use/test_browser_use.py",
    "gui_agent.py": "adapters/gui/test_wrapper.py",
    "langgraph_agent.py": "adapters/langgraph/test_examples.py",
    "langgraph_workers.py": "adapters/langgraph/test_examples.py",
    "mcp_client.py": "adapters/mcp/test_server.py",
    "openai_agent.py": "adapters/clients/test_proxy.py",
    "orders.py": "trainers/synthesis/test_environments.py",
    "proxy_step.sh": "adapters/clients/test_proxy.py",
    "spreadsheet_agent.py": "adapters/clients/test_spreadsheet_example.py",
}
EXAMPLES = sorted(path.name for path in ROOT.glob("examples/[!._]*"))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in TEST_FILE_BY_EXAMPLE])
def test_commands_in_example_docstring_run(reader, name):
    docstring = (ROOT / "examples" / name).read_text().split('"""')[1]
    lines = [line.strip() for line in docstring.splitlines()]
    commands = [line for line in lines if line.startswith(("python ", "atmem-sdk "))]
    assert any(f"examples/{name}" in command for command in commands)
    reader.run_shell("\n".join(commands))


@pytest.mark.parametrize("name", TEST_FILE_BY_EXAMPLE)
def test_example_is_referenced_by_its_test_file(name):
    test_source = (ROOT / "tests" / TEST_FILE_BY_EXAMPLE[name]).read_text()
    assert name in EXAMPLES and f'{name}"' in test_source
