"""`python -m atmem_sdk` is the `atmem-sdk` command."""

from atmem_sdk.cli.main import main

main()
