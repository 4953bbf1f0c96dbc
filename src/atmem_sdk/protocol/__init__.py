"""The text that a model and the memory exchange: instructions, the view and replies. No I/O."""

from atmem_sdk.protocol.instructions import TOOL_NAME, instructions, tool_instructions, tool_schema
from atmem_sdk.protocol.parse import Dialect, read_block
from atmem_sdk.protocol.readback import ParsedView, as_snapshot, read_view
from atmem_sdk.protocol.reply import ScannedReply, scan
from atmem_sdk.protocol.selection import estimate_tokens
from atmem_sdk.protocol.view import render_view

__all__ = [
    "TOOL_NAME",
    "Dialect",
    "ParsedView",
    "ScannedReply",
    "as_snapshot",
    "estimate_tokens",
    "instructions",
    "read_block",
    "read_view",
    "render_view",
    "scan",
    "tool_instructions",
    "tool_schema",
]
