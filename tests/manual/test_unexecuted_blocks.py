"""Static checks of the code blocks that the tests cannot execute, and of the substitutions."""

import re
import shlex
import subprocess
import tomllib
from importlib import metadata

import pytest
import typer

from atmem_sdk.cli.main import app

from .blocks import PAGES, ROOT, parse_blocks
from .substitutions import SERVER_ADDRESSES, SUBSTITUTIONS

BLOCKS = [block for page in PAGES for block in parse_blocks(page)]
INSTALL_BLOCKS = [block for block in BLOCKS if block.is_install]
UNEXECUTED_BLOCKS = [block for block in BLOCKS if not (block.is_executed or block.is_install)]
UNSUPPORTED_COMMANDS = r"\bmake |vllm serve|--nnodes|opentelemetry-instrument"


def parse_cli_arguments(arguments):
    command = typer.main.get_command(app)
    while isinstance(command, typer.core.TyperGroup):
        command = command.get_command(typer.Context(command), name := arguments.pop(0))
        assert command, f"There is no command {name}."
    return command.make_context(name, arguments).params


@pytest.mark.parametrize("block", INSTALL_BLOCKS, ids=[block.location for block in INSTALL_BLOCKS])
def test_install_block_names_existing_packages_and_extras(block):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for line in block.text.splitlines():
        pip, install, *requirements = shlex.split(line, comments=True)
        assert (pip, install) == ("pip", "install")
        for requirement in requirements:
            name, *requested_extras = re.findall(r"[\w.-]+", requirement)
            known_extras = (
                extras if name == "." else metadata.metadata(name).get_all("Provides-Extra", [])
            )
            assert name != "atmem-sdk" and set(requested_extras) <= set(known_extras)


@pytest.mark.parametrize(
    "block", UNEXECUTED_BLOCKS, ids=[block.location for block in UNEXECUTED_BLOCKS]
)
def test_unexecuted_block_has_an_unsupported_command_and_parses(block):
    assert block.language == "sh" and re.search(UNSUPPORTED_COMMANDS, block.text)
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for arguments in re.findall(r"(?:atmem-sdk|-m atmem_sdk) (.*)", block.text):
        parse_cli_arguments(shlex.split(arguments, comments=True))
    for target in re.findall(r"^make (\w+)", block.text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for recipe in re.findall(r"recipes/\S+", block.text):
        assert (ROOT / recipe).exists()


@pytest.mark.parametrize("command", ["serve", "proxy --upstream URL"])
def test_documented_addresses_use_the_default_ports(command):
    port = parse_cli_arguments(command.split())["port"]
    assert all(
        url.endswith(f":{port}") for url in SERVER_ADDRESSES[f"atmem-sdk {command.split()[0]}"]
    )


def test_every_substitution_matches_a_block_or_recipe():
    texts = [block.text for block in BLOCKS if block.is_executed]
    texts += [recipe.read_text() for recipe in ROOT.glob("recipes/*/*.toml")]
    for pattern in SUBSTITUTIONS:
        assert any(re.search(pattern, text) for text in texts), pattern
