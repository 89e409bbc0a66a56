"""The `backend-plugin` command."""
