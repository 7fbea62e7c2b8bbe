"""Scaling studies: launching a grid of timed runs, and the figures and the cost model made from them."""
