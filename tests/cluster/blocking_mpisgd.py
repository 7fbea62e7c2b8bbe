#!/usr/bin/env python
"""`mpisgd`, but it blocks in one phase until it receives a signal, so that no test depends on timing.

It blocks if the file `block` exists, which names the phase: loading or training. Each rank creates `blocked PID`
on arrival and `signalled PID` after the signal, and continues once `block` is deleted.
"""

import os
import signal
import sys
import time
from pathlib import Path

from mpisgd.cli import main, train
from mpisgd.training.session import TrainingSession

BLOCK_FILE = Path("block")
read_shard, run_session, received = train.read_shard, TrainingSession.run, []


def wait_for_signal():
    if received:
        return
    handler = signal.getsignal(signal.SIGUSR1)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *details: received.append(handler(*details)))
    Path(f"blocked {os.getpid()}").touch()
    while not received:
        time.sleep(0.05)
    Path(f"signalled {os.getpid()}").touch()
    while BLOCK_FILE.exists():
        time.sleep(0.05)


def block_before_loading(*arguments, **options):
    wait_for_signal()
    return read_shard(*arguments, **options)


def block_after_first_epoch(session, hooks):
    hooks.callback = lambda record: wait_for_signal()
    return run_session(session, hooks)


if BLOCK_FILE.exists() and BLOCK_FILE.read_text() == "loading":
    train.read_shard = block_before_loading
elif BLOCK_FILE.exists():
    TrainingSession.run = block_after_first_epoch
sys.exit(main.main())
