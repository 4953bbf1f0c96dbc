"""One bash process per test, in which `cd`, `export` and background servers persist."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

TIMEOUT_SECONDS = 600


class Terminal:
    def __init__(self, scratch_directory):
        self._script_path = scratch_directory / "script.sh"
        self._output_path = scratch_directory / "output.txt"
        self._output_path.touch()
        self._bash = psutil.Popen(
            ["bash", "-euo", "pipefail"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._watchdog = threading.Timer(TIMEOUT_SECONDS, self._kill_process_group)
        self._watchdog.start()

    @property
    def working_directory(self):
        return Path(self._bash.cwd())

    @property
    def output(self):
        return self._output_path.read_text()

    def get_environment(self):
        self._send_line(f"env -0 > {self._script_path}")
        entries = self._script_path.read_text().split("\0")[:-1]
        return dict(entry.split("=", 1) for entry in entries)

    def run_script(self, script):
        """Run `script`, and fail if any of its commands has a non-zero exit status."""
        self._script_path.write_text(script)
        line = f"source {self._script_path} < /dev/null >> {self._output_path} 2>&1"
        self._send_line(line, script)

    def start_server(self, command):
        """Run `command` in the background, and return its address once it answers HTTP requests."""
        self.run_script(f"{command} --port 0 &")
        pid = int(self._send_line("true", echo_expression="$!"))
        with suppress(psutil.NoSuchProcess):
            server = psutil.Process(pid)
            while server.status() != psutil.STATUS_ZOMBIE:
                for socket in server.net_connections("tcp4"):
                    if socket.status == psutil.CONN_LISTEN:
                        address = "{}:{}".format(*socket.laddr)
                        httpx.get(f"http://{address}", timeout=TIMEOUT_SECONDS, trust_env=False)
                        return address
                time.sleep(0.1)
        raise AssertionError(f"{command} exited before it opened a port:\n{self.output}")

    def close(self):
        self._watchdog.cancel()
        self._kill_process_group()
        self._bash.communicate()

    def _send_line(self, line, script="", echo_expression="done"):
        """Run `line`, and return the value of `echo_expression`. `script` is shown on failure."""
        print(f"{line}; echo {echo_expression}", file=self._bash.stdin, flush=True)
        response = self._bash.stdout.readline()
        assert response, f"This script failed:\n{script}\nOutput so far:\n{self.output[-4000:]}"
        return response

    def _kill_process_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
