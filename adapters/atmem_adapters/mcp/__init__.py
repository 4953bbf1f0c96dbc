"""An MCP server that exposes task memory as tools."""
