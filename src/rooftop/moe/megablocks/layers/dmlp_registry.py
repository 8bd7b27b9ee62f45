"""The class of a dropless layer's experts, by `mlp_type` and `mlp_impl`."""

from .arguments import Arguments, check_arguments
from .glu import GroupedGLU, SparseGLU
from .mlp import GroupedMLP, SparseMLP

# Other projects put their own classes into this table, under this name.
_REGISTRY: dict[str, dict[str, type[SparseMLP]]] = {
    "mlp": {"grouped": GroupedMLP, "sparse": SparseMLP},
    "glu": {"grouped": GroupedGLU, "sparse": SparseGLU},
}


def get(args: Arguments) -> SparseMLP:
    """Builds the experts that `args` call for."""
    check_arguments(args)
    return _REGISTRY[args.mlp_type][args.mlp_impl](args)
