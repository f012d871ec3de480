"""Episode file readers for the native, CHORES, Habitat ObjectNav and VLN-CE formats."""
