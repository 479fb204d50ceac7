"""The mendings, in the order in which they are applied. Each file here is one, with its reason."""

import importlib
import pkgutil

# Loops come before ops, so that a body is mended once, as a graph of its own. A mending that writes an op comes
# before the one that mends it, and sizes are widened when all are written. The rest follow the alphabet.
_FIRST = [
    "state",
    "compiled_calls",
    "recurrent",
    "hashing",
    "audio",
    "fourier",
    "dilation",
    "slice_update",
    "layer_norm",
    "erfc",
]
_FIRST += ["elementary", "sign_bit", "conv_transpose"]
_FIRST += ["resize_filters", "resize_sizes", "resize_integers", "buckets", "lookup", "bincount", "division", "one_hot"]
_LAST = ["symbolic_sizes"]
_REST = sorted({module.name for module in pkgutil.iter_modules(__path__)} - {*_FIRST, *_LAST})

MENDINGS = [importlib.import_module(f"{__name__}.{name}").MENDING for name in _FIRST + _REST + _LAST]
# These two only report what freezing did, so they hold even where no other is applied.
FROM_FREEZING = MENDINGS[:2]
