"""`reach doctor`: checks for common deployment mistakes. Only `storage` needs the server extra."""
