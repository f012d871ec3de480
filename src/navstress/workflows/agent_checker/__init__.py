"""The `check` command, which tests an agent against the agent contract."""
