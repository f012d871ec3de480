"""Training of the shipped weights, and adversarial training on a run's findings."""
