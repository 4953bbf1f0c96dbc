"""Imports atmem-sdk and makes a first write."""

import sys

from atmem_sdk import Memory

with Memory(sys.argv[1]) as memory:
    memory.task("shipments").add({"grams": 1}, id="SH-1")
