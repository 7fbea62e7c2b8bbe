"""Training: the loop, and what steers and stops it."""
