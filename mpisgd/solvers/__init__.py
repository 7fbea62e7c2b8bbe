"""Minimization algorithms."""
