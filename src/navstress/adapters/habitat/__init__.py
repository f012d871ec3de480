"""habitat-sim as a world, and any `habitat.Agent` as an agent."""
