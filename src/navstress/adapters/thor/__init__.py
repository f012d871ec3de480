"""AI2-THOR, the CHORES benchmark, and its agents SPOC and FLaRe."""
