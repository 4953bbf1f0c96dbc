"""The name that the log records as the actor of a command."""

import getpass
import os


def get_operator_name() -> str:
    """Return the user's login name."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        return f"uid {os.getuid()}"
