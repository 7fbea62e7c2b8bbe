"""The global random generators that a module or a dataset may draw from: PyTorch's, NumPy's and Python's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def get_random_state(device: torch.device) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(legacy=False), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """A device's generator stays as it is if `state` comes from another type of device."""
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def seed_generators(key: tuple[int, ...], device: torch.device) -> None:
    """Seed every generator from `key`. Each gets its own seed, as they share one algorithm."""
    seeds = np.random.SeedSequence(key).generate_state(4).tolist()
    torch.default_generator.manual_seed(seeds[0])
    np.random.seed(seeds[1])
    random.seed(seeds[2])
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seeds[3]).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def fork_generators(key: tuple[int, ...], device: torch.device = CPU) -> Iterator[None]:
    """Run a block with generators seeded from `key`, and then restore them."""
    state = get_random_state(device)
    seed_generators(key, device)
    try:
        yield
    finally:
        set_random_state(state, device)
