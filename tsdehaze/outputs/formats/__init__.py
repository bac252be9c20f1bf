"""One module per entry of `settings.formats.FORMATS`.

Each defines `plan(path, name, profile, options, coverage)`, which returns an `OutputWriter`. A tile pyramid
also defines `Scheme`, a subclass of `TilingScheme`.
"""

from importlib import import_module
from types import ModuleType

from tsdehaze.settings.formats import FORMATS


def import_format(name: str) -> ModuleType:
    """Import the module of a format on first use. Raises KeyError if `name` is not registered."""
    return import_module(f"{__name__}.{FORMATS[name].name}")
