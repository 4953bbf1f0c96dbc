"""The `atmem-sdk` command."""
