"""The MCP adapter. It needs the `mcp` extra."""
