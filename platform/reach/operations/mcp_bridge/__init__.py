"""The bridge from an MCP host on standard input and output to the hub's MCP server."""
