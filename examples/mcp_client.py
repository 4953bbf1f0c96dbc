"""The MCP SDK's client starts `atmem-sdk mcp`, and makes the calls that a model would.

python examples/mcp_client.py
"""

import asyncio
import sys

from mcp import Client, StdioServerParameters

TOOL_CALLS = [
    ("update_task_memory", {"add": [{"id": "inv-1", "values": {"amount": "12.50"}}]}),
    ("complete_task", {}),  # Refused: the invoice remains.
    ("find_in_task_memory", {"text": "12.50"}),
    ("update_task_memory", {"finish": ["inv-1"]}),
    ("complete_task", {}),
]


async def main() -> None:
    server_arguments = ["-m", "atmem_sdk", "mcp", "--db", ":memory:", "--task", "march"]
    async with Client(
        StdioServerParameters(command=sys.executable, args=server_arguments)
    ) as client:
        for tool_name, arguments in TOOL_CALLS:
            result = await client.call_tool(tool_name, arguments)
            print(f"> {tool_name} {arguments}\n{result.content[0].text}")


asyncio.run(main())
