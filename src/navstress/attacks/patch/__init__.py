"""The adversarial patch attack: a semi-transparent decal on the goal, optimized over many views to evade detection."""
