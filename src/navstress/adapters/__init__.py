"""Other people's simulators and agents, and the bridge to another Python environment."""
