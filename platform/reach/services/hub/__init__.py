"""The hub process: the HTTP API for agents, workers and administrators, the MCP server and the console."""
