"""Synchronous data-parallel mini-batch SGD over MPI: the same model on any number of ranks."""

# Imported on first use: scikit-learn and PyTorch are extras, and the command line must start quickly.
lazy import mpisgd.torch
lazy from mpisgd.data.loading import load_shard
lazy from mpisgd.errors import ConvergenceWarning, DivergedError, InputError, MpisgdError
lazy from mpisgd.estimators import Classifier, Regressor
lazy from mpisgd.minimization import minimize
lazy from mpisgd.model import Model, load_model

del mpisgd  # the first import binds this name, and makes `torch` a lazy attribute
__version__ = "0.3.0"
__all__ = [
    "Classifier",
    "ConvergenceWarning",
    "DivergedError",
    "InputError",
    "Model",
    "MpisgdError",
    "Regressor",
    "load_model",
    "load_shard",
    "minimize",
]
