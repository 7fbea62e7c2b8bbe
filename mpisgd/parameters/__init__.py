"""Weights, optimizer state and the update kernel."""
