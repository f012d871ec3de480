"""Controls, statistics, scheduling and the result store."""
