"""Imports point down the package's layers, with no cycle. Lazy and function-level imports count too."""

import ast
import re
from graphlib import TopologicalSorter

from launching import ROOT

# From the bottom up. A module may import from its own layer and from lower ones.
LAYERS = [
    "errors",
    "runtime",
    "data",
    "settings losses optimizers schedules activations targets",
    "parameters",
    "objectives model sklearn_protocol",
    "solvers",
    "training",
    "selection evaluation",
    "cli estimators minimization torch study",
    "__init__ __main__",
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mpisgd").rglob("*.py")
}


def find_imports(source):
    """The package's modules that `source` imports anywhere, or names in a string as for `import_module`."""
    names = set()
    for node in ast.walk(ast.parse(re.sub(r'"-m",\s*"[\w.]+"', "None", source))):  # `python -m` is no import
        match node:
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                qualified = {f"{node.module}.{alias.name}" for alias in node.names} - {"mpisgd.__version__"}
                names |= {name if name in PATHS else node.module for name in qualified}
            case ast.Constant(value=str(text)) if text.startswith("mpisgd."):
                names.add(text)
    return names & PATHS.keys()


def get_layer_index(module):
    return LAYER_INDICES[f"{module}.__init__".split(".")[1]]


IMPORTS = {module: find_imports(path.read_text()) for module, path in PATHS.items()}


def test_every_form_of_import_is_found():
    source = """
lazy from mpisgd.model import Model
from mpisgd import __version__, losses
def load():
    import mpisgd.settings
    return import_module("mpisgd.errors")
"""
    assert find_imports(source) == {"mpisgd.model", "mpisgd.losses", "mpisgd.settings", "mpisgd.errors"}


def test_no_module_imports_from_a_higher_layer():
    edges = [(module, imported) for module, names in IMPORTS.items() for imported in names]
    assert [edge for edge in edges if get_layer_index(edge[0]) < get_layer_index(edge[1])] == []


def test_only_its_own_package_imports_pytorch():
    pattern = re.compile(r"^\s*(lazy )?(import|from) torch\b", re.MULTILINE)
    assert {module.split(".")[1] for module, path in PATHS.items() if pattern.search(path.read_text())} == {"torch"}


def test_imports_have_no_cycle():
    order = list(TopologicalSorter(IMPORTS).static_order())  # raises CycleError, which lists the cycle
    assert len(order) == len(PATHS)
