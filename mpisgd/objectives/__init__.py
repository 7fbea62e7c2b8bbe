"""Losses and gradients over a dataset: linear models, multilayer perceptrons and user functions."""
