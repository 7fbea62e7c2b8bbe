"""The other trainers. Each module imports its library, so a worker loads only those that it uses."""

from importlib import import_module

from benchmarks.peers.peer import Peer, Problem

_PEER_CLASSES = {
    "scikit-learn": "scikit.ScikitBatch",
    "scikit-learn SGD": "scikit.ScikitSgd",
    "LIBLINEAR": "liblinear.Liblinear",
    "Snap ML": "snap.SnapMl",
    "glum": "glum.Glum",
    "skglm": "skglm.Skglm",
    "PyTorch": "pytorch.Torch",
    "PyTorch DDP": "pytorch.DistributedTorch",
    "Vowpal Wabbit": "vowpal.VowpalWabbit",
}
CONVERGENCE_PEERS = [name for name in _PEER_CLASSES if name not in ("PyTorch DDP", "Vowpal Wabbit")]
EPOCH_PEERS = ["scikit-learn SGD", "PyTorch", "PyTorch DDP", "Vowpal Wabbit"]


def create_peer(name: str, problem: Problem) -> Peer:
    module_name, class_name = _PEER_CLASSES[name].split(".")
    return getattr(import_module(f"benchmarks.peers.{module_name}"), class_name)(problem)
