"""The MCP server, through which MCP hosts call tools as an agent."""
