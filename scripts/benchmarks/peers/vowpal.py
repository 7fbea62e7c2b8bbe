"""Vowpal Wabbit, from its binary cache file: one thread reads and one learns. It never shuffles."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from vowpalwabbit import Workspace

from benchmarks.cache import get_cached_path
from benchmarks.objective import Weights
from benchmarks.peers.peer import GetWeights, Peer, Settings

_INTERCEPT_HASH = 11650396


class VowpalWabbit(Peer):
    epoch_settings: ClassVar[Settings] = {"learning_rate": 0.5}

    def supports_threads(self, settings: Settings) -> bool:
        return False

    def prepare_data(self, settings: Settings) -> None:
        self._cache_path = get_cached_path(f"vowpal/{self.problem.name}.cache", self._write_cache)

    def _write_cache(self, path: Path) -> None:
        from benchmarks.text_files import write_text_file

        text_path = path.with_suffix(".vw")
        write_text_file(text_path, self.problem.X, 2 * self.problem.y - 1)
        self._run_workspace("--data", text_path, "--cache_file", path, "--noop").finish()
        text_path.unlink()

    def _run_workspace(self, *options: object) -> Workspace:
        # The smallest table without a collision. Numbered features are not hashed, but the intercept is.
        bits = next(bits for bits in range(1, 25) if _INTERCEPT_HASH % 2**bits > self.problem.feature_count)
        return Workspace(arg_list=list(map(str, [*options, "--quiet", "--holdout_off", "-b", bits])))

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        options = ["--sgd", "--learning_rate", settings["learning_rate"], "--l2", self.objective.l2, "--passes", effort]
        workspace = self._run_workspace("--cache_file", self._cache_path, "--loss_function", "logistic", *options)

        def get_weights() -> Weights:
            indices = [*range(1, self.problem.feature_count + 1), _INTERCEPT_HASH]
            weights = np.array([workspace.get_weight(index) for index in indices])
            return weights[:-1], weights[-1:]

        return get_weights
