"""The estimators' parameters and their documentation, derived from the settings and the column options."""

import textwrap
from dataclasses import fields

from mpisgd.data.options import TRAINING, ReadOptions
from mpisgd.losses import LOSSES
from mpisgd.settings import DEFAULTS, SPECS

SETTING_BY_PARAMETER = {"random_state" if name == "seed" else name: name for name in SPECS}
FRAME_OPTIONS = [option for option in fields(ReadOptions) if option.metadata["scope"] == TRAINING]
FRAME_OPTIONS += [option for option in fields(ReadOptions) if option.name in ("offset", "exposure")]
_EXTRA_PARAMETERS = {  # the default and the description
    **{option.name: (option.default, f"for a data frame: {option.metadata['help']}") for option in FRAME_OPTIONS},
    "comm": (None, "the mpi4py communicator of the ranks that train together (default: COMM_WORLD)"),
    "callback": (None, "`callback(estimator, record)` runs at each evaluation; a true result on any rank stops"),
    "allow_copies": (False, "accept identical rows on every rank, which is nearly always a mistake"),
}
PARAMETER_DEFAULTS = {parameter: DEFAULTS[name] for parameter, name in SETTING_BY_PARAMETER.items()}
PARAMETER_DEFAULTS |= {name: default for name, (default, _) in _EXTRA_PARAMETERS.items()}


def list_losses(is_classification: bool) -> list[str]:
    return [name for name, loss in LOSSES.items() if loss.is_classification == is_classification]


def document_parameters[T](cls: type[T]) -> type[T]:
    """Append every parameter to the docstring of `cls`, from the declarations of the settings."""
    default_loss = vars(cls)["_default_loss"]
    specs = {parameter: SPECS[name] for parameter, name in SETTING_BY_PARAMETER.items()}
    entries = {name: (f"{spec.describe_valid_values()}, ", spec.help) for name, spec in specs.items()}
    entries["loss"] = (
        f"one of {', '.join(list_losses(LOSSES[default_loss].is_classification))}, ",
        f"None means the loss of the `init` model, or else {default_loss}"
        + " (poisson with an exposure)" * (default_loss == "squared"),
    )
    entries["class_weight"] = "balanced or a dict from label to weight, ", specs["class_weight"].help
    entries["random_state"] = "an integer, RandomState or Generator, ", specs["random_state"].help
    entries |= {name: ("", text) for name, (_, text) in _EXTRA_PARAMETERS.items()}
    cls.__doc__ = f"{cls.__doc__}\n\nParameters\n----------"
    for name, (values, text) in entries.items():
        description = textwrap.indent(textwrap.fill(text, 100), "    ")
        cls.__doc__ += f"\n{name} : {values}default={PARAMETER_DEFAULTS[name]!r}\n{description}"
    return cls
