"""The memory that a rank needs for a run: its rows, the model, and the state of the larger solver."""

import numpy as np

from mpisgd.data.shard import Csr
from mpisgd.parameters.layout import ParameterLayout
from mpisgd.parameters.update_kernel import count_fields
from mpisgd.runtime.memory import is_mapped
from mpisgd.solvers.lbfgs import LbfgsConfig
from mpisgd.solvers.refresh_policy import MAX_BLOCK_ENTRIES
from mpisgd.solvers.sgd import SgdConfig
from mpisgd.training.preparation import BYTES_PER_FEATURE, TrainingData


def estimate_memory(data: TrainingData, layout: ParameterLayout, sgd: SgdConfig, lbfgs: LbfgsConfig | None) -> int:
    """Return the bytes of this rank. The stages run one after the other, so only the larger counts."""
    settings, features, row_range = sgd.settings, data.shard.features, data.shard.row_range
    itemsize, is_sparse = np.dtype(settings.precision).itemsize, isinstance(features, Csr)
    thread_count = 1 if settings.hidden else data.thread_count
    # Each thread has gradient sums and, for sparse rows, a table of weights and accumulators.
    sgd_bytes = layout.size * (
        count_fields(sgd.optimizer, settings.l1 > 0) * itemsize + thread_count * (8 + 16 * is_sparse)
    )
    lbfgs_bytes = 0
    if lbfgs:
        capacity, history_type = lbfgs.history_shape
        # A checkpoint gathers the vectors that are otherwise divided among the ranks.
        vector_bytes = (48 + 2 * capacity * np.dtype(history_type).itemsize) * lbfgs.weight_count
        lbfgs_bytes = vector_bytes // (1 if settings.checkpoint else data.communicator.size)
        lbfgs_bytes += 8 * lbfgs.weight_count * (1 + thread_count) + 16 * is_sparse * layout.size * thread_count
        lbfgs_bytes += 32 * min(MAX_BLOCK_ENTRIES, lbfgs.weight_count**2 // layout.output_count)
    row_bytes = 12 * row_range.row_count + 4 * row_range.global_row_count * (settings.shuffle == "uniform")
    arrays = features[:3] if isinstance(features, Csr) else [features]
    row_bytes += sum(array.nbytes for array in arrays if not is_mapped(array))
    return row_bytes + BYTES_PER_FEATURE * layout.feature_count + 16 * layout.size + max(sgd_bytes, lbfgs_bytes)
