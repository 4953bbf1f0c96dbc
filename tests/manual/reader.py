"""Executes the code blocks of a page from top to bottom."""

import os
import re
from contextlib import chdir
from unittest import mock

from .blocks import parse_blocks
from .substitutions import SERVER_ADDRESSES, apply_substitutions

EXPECTED_OUTPUT_COMMENT = re.compile(r"^ *print\(.*\)  # (.*)", re.MULTILINE)


class PageReader:
    """Runs shell blocks in one terminal and Python blocks in this process.

    Attributes:
        terminal: The `Terminal` that runs the shell blocks.
        hosts: The address of a test server for each host that a page may name.
        namespace: The global variables that the Python blocks share.
    """

    def __init__(self, terminal, capsys, hosts):
        self.terminal, self.hosts, self.namespace = terminal, hosts, {"__name__": "__main__"}
        self._capsys, self._python_output = capsys, ""

    @property
    def output(self):
        return self.terminal.output + self._python_output

    def follow(self, page, *checks):
        """Execute `page`. A block that is not code or a file is passed to the next of `checks`."""
        checks = list(checks)
        blocks = [block for block in parse_blocks(page) if block.is_executed]
        all_text = "".join(block.text for block in blocks)
        for block in blocks:
            if block.file_name:
                assert block.file_name in all_text, f"No command uses the file at {block.location}."
                path = self.terminal.working_directory / block.file_name
                path.write_text(apply_substitutions(block.text, self.hosts))
            elif block.language == "sh":
                self.run_shell(block.text)
            elif block.language == "python":
                self.run_python(block.text, block.location)
            else:
                assert checks, f"Nothing runs or checks the block at {block.location}."
                checks.pop(0)(block.text)
        assert not checks, f"{page} has fewer blocks to check than its test expects."

    def run_shell(self, script):
        """Run `script`. If its last line starts a server, leave the server running."""
        assert "pip " not in script, 'A block with pip needs a title that begins with "Install".'
        script = apply_substitutions(script, self.hosts)
        *earlier_lines, last_line = script.splitlines()
        for command, documented_addresses in SERVER_ADDRESSES.items():
            assert not any(line.startswith(command) for line in earlier_lines), (
                f"{command} never exits, so it must be the last line of its block."
            )
            if last_line.startswith(command):
                self.terminal.run_script("\n".join(earlier_lines))
                address = self.terminal.start_server(last_line.partition("  #")[0])
                self.hosts |= dict.fromkeys([command, *documented_addresses], address)
                return
        self.terminal.run_script(script)

    def run_python(self, code, location):
        """Run `code`. A comment after a `print` is its expected line, with `...` as a wildcard."""
        environment = self.terminal.get_environment()
        with chdir(self.terminal.working_directory), mock.patch.dict(os.environ, environment):
            exec(compile(apply_substitutions(code, self.hosts), location, "exec"), self.namespace)
        self._python_output += (output := self._capsys.readouterr().out)
        for expected_line in EXPECTED_OUTPUT_COMMENT.findall(code):
            pattern = ".*".join(map(re.escape, expected_line.split("...")))
            assert re.search(f"^{pattern}$", output, re.MULTILINE), (
                f"{location} printed {output!r}; expected the line {expected_line!r}."
            )
