"""The `reach` command: argument parsing and output."""
