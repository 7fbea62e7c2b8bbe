"""The search for the peer settings that reach the tolerance soonest. It runs in one single-threaded worker.

All variants of all peers advance under a time limit that grows by rounds, and that falls to what could still win
once one has converged. The clock is CPU time, so the machine need not be idle.
"""

import multiprocessing
import resource
import signal
from dataclasses import dataclass, field
from math import ceil, inf, log
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.peers import CONVERGENCE_PEERS, create_peer
from benchmarks.peers.peer import Peer, Problem, Settings

_ROUND_LIMITS = (0.1, 0.4, 1.5, 5, 15, 45)  # CPU seconds of one fit
_MIN_MARGIN = 1.25  # of a limit over the best time, for a variant without threads
_LEARNING_RATE_FACTOR = 3
_MAX_TUNING_SECONDS = 6
_MAX_EFFORT = 4096
_BISECTION_PRECISION = 0.1
_SHORT_FIT_SECONDS = 0.05  # below it, the page faults of a new process dominate the first fit
# On the softmax workloads one fit takes about 20 CPU seconds, so a search of every variant is very slow.
# These are the peer, settings and effort that won such a search. Delete an entry to repeat it.
_PRESELECTED_VARIANTS = {
    "sector": ("scikit-learn", {"solver": "newton-cg", "dtype": "float32"}, 8),
    "fashion-mnist": ("PyTorch", {"optimizer": "adam", "batch_size": 512, "learning_rate": 0.03}, 60),
}


def _get_cpu_seconds() -> float:
    """Unlike `time.process_time`, this keeps its resolution while a profiling timer runs."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


@dataclass
class Trial:
    settings: Settings
    effort: int
    gap_ratio: float  # (F - F*) / tolerance; infinite after a timeout, an error or divergence
    cpu_seconds: float

    @property
    def has_converged(self) -> bool:
        return self.gap_ratio <= 1


@dataclass
class VariantSearch:
    peer_name: str
    peer: Peer
    settings: Settings
    trials: list[Trial] = field(default_factory=list)  # the best at each effort, none converged
    result: Trial | None = None
    is_abandoned: bool = False
    min_limit: float = 0.0  # of the next trial, after one that timed out

    @property
    def max_speedup(self) -> int:
        return 2 if self.peer.supports_threads(self.settings) else 1

    def _run_trial(self, settings: Settings, effort: int, timeout: float) -> Trial | None:
        """Return None after `timeout` CPU seconds. The fit runs in a child, since only a signal can stop a solver."""

        def run_fit(connection: Connection) -> None:
            for _ in range(2):
                signal.setitimer(signal.ITIMER_PROF, timeout)
                start_time = _get_cpu_seconds()
                get_weights = self.peer.fit(settings, effort)
                if (seconds := _get_cpu_seconds() - start_time) > _SHORT_FIT_SECONDS:
                    break
            signal.setitimer(signal.ITIMER_PROF, 0)
            # The timed run checks the gap in float64.
            connection.send((self.peer.problem.compute_gap_ratio(get_weights(), np.float32), seconds))

        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=run_fit, args=[sender])
        child.start()
        child.join()
        if child.exitcode == -signal.SIGPROF:
            return None
        return Trial(settings, effort, *((inf, 0.0) if child.exitcode else receiver.recv()))

    def _tune_learning_rate(self, first: Trial, timeout: float) -> Trial:
        best = first
        for factor in (_LEARNING_RATE_FACTOR, 1 / _LEARNING_RATE_FACTOR):
            while not best.has_converged:
                learning_rate = float(f"{best.settings['learning_rate'] * factor:.2g}")
                trial = self._run_trial(best.settings | {"learning_rate": learning_rate}, best.effort, timeout)
                if not (trial and trial.gap_ratio < 0.97 * best.gap_ratio):
                    break
                best = trial
            if best is not first:
                break
        return best

    def _minimize_effort(self, converged: Trial, timeout: float) -> Trial:
        """Bisect, interpolating the logarithm of the gap."""
        low, low_gap = (self.trials[-1].effort, self.trials[-1].gap_ratio) if self.trials else (0, inf)
        while (interval := converged.effort - low) > max(1, _BISECTION_PRECISION * converged.effort):
            fraction = log(low_gap) / log(low_gap / max(converged.gap_ratio, 1e-3)) if low_gap < inf else 0.5
            effort = min(low + ceil(np.clip(fraction, 0.25, 0.8) * interval), converged.effort - 1)
            trial = self._run_trial(converged.settings, effort, timeout)
            if trial and trial.has_converged:
                converged = trial
            else:
                low, low_gap = effort, trial.gap_ratio if trial else inf
        return converged

    def _select_effort(self, limit: float) -> int | None:
        """Return the next effort, or None if no larger one fits in `limit` or could converge within it."""
        if not self.trials:
            return 1
        last = self.trials[-1]
        previous = self.trials[-2] if len(self.trials) > 1 else Trial({}, 0, inf, 0.0)
        seconds_per_effort = max((last.cpu_seconds - previous.cpu_seconds) / (last.effort - previous.effort), 1e-6)
        max_effort = last.effort + (limit - last.cpu_seconds) / seconds_per_effort
        # The gap of a stochastic method falls no faster than the cube of the epochs.
        if "learning_rate" in last.settings and last.effort > 2 and last.gap_ratio > (max_effort / last.effort) ** 3:
            return None
        is_tolerance = "tolerance" in self.peer.describe_effort(last.settings, 1)
        effort = int(min(max_effort, last.effort + 3 if is_tolerance else 3 * last.effort))
        return effort if effort >= last.effort + (1 if is_tolerance else ceil(last.effort / 4)) else None

    def verify_effort(self, effort: int) -> None:
        self.peer.prepare_data(self.settings)
        trial = self._run_trial(self.settings, effort, 2 * _ROUND_LIMITS[-1])
        self.result = trial if trial and trial.has_converged else None

    def advance(self, limit: float, final_limit: float) -> None:
        """Raise the effort until a fit converges, stalls, or would take over `limit` CPU seconds.

        `final_limit` bounds the limits of all later rounds.
        """
        while not (self.result or self.is_abandoned) and limit > self.min_limit:
            if not self.trials:
                self.peer.prepare_data(self.settings)
            if (effort := self._select_effort(limit)) is None:
                return
            timeout = 1.2 * limit
            if not (trial := self._run_trial(self.settings, effort, timeout)):
                self.min_limit = timeout
                return
            if "learning_rate" in self.settings and (
                not self.trials or trial.cpu_seconds < min(final_limit / 2, _MAX_TUNING_SECONDS)
            ):
                trial = self._tune_learning_rate(trial, timeout)
                self.settings = trial.settings
            if trial.has_converged:
                self.result = self._minimize_effort(trial, timeout)
                return
            earlier_gaps = [earlier.gap_ratio for earlier in self.trials[:-2]]
            has_stalled = effort > 25 and trial.gap_ratio >= 0.9 * min(earlier_gaps, default=inf)
            self.is_abandoned = has_stalled or effort > _MAX_EFFORT
            self.trials.append(trial)


def _prune_stochastic_variants(searches: list[VariantSearch]) -> None:
    """Of each peer's variants with a learning rate, abandon those whose gap is over twice the smallest."""
    candidates = [search for search in searches if "learning_rate" in search.settings and len(search.trials) > 1]
    for search in candidates:
        min_gap = min(other.trials[-1].gap_ratio for other in candidates if other.peer is search.peer)
        search.is_abandoned |= search.trials[-1].gap_ratio > 2 * min_gap


def _describe_search(search: VariantSearch, limit: float) -> dict[str, Any]:
    return (
        {"peer": search.peer_name, "settings": search.settings, "max_speedup": search.max_speedup}
        | (vars(search.result) if search.result else {"limit": limit})
        | {"trials": [[trial.effort, trial.gap_ratio, trial.cpu_seconds] for trial in search.trials]}
    )


def search_settings(workload: str) -> list[dict[str, Any]]:
    """Return each variant's converged trial, or else its time limit and its smallest gap."""
    problem = Problem(workload)
    if workload in _PRESELECTED_VARIANTS:
        name, settings, effort = _PRESELECTED_VARIANTS[workload]
        search = VariantSearch(name, create_peer(name, problem), settings)
        search.verify_effort(effort)
        if search.result:
            return [_describe_search(search, inf)]
    peers = {name: create_peer(name, problem) for name in CONVERGENCE_PEERS}
    searches = [
        VariantSearch(name, peer, settings) for name, peer in peers.items() for settings in peer.list_variants()
    ]
    best_seconds, limits = inf, {}
    for round_limit in _ROUND_LIMITS:
        # Variants that are closest to the tolerance go first, so that the limit falls early.
        for search in sorted(searches, key=lambda search: search.trials[-1].gap_ratio if search.trials else inf):
            final_limit = max(max(search.max_speedup, _MIN_MARGIN) * best_seconds, _ROUND_LIMITS[0])
            limit = min(round_limit, final_limit)
            limits[id(search)] = max(limit, limits.get(id(search), 0))
            search.advance(limit, final_limit)
            best_seconds = min(best_seconds, search.result.cpu_seconds if search.result else inf)
        if round_limit >= 2 * best_seconds:
            break
        _prune_stochastic_variants(searches)
    return [_describe_search(search, limits[id(search)]) for search in searches]
