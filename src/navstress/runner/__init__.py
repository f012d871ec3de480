"""Plans and executes a run, and reports its results."""
