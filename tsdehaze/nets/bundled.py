"""The checkpoints bundled with the package."""

from pathlib import Path

_ROOT = Path(__file__).parents[1]
# Inside the package once installed, beside it in a clone.
WEIGHTS_DIRECTORY = _ROOT / "weights" if (_ROOT / "weights").is_dir() else _ROOT.parent / "weights"
SEAMLINE_MODEL = "seamline"
# The checkpoint that replaces a bundled model on linear data.
LINEAR_VARIANTS = {"field": "field-real"}


def list_bundled_checkpoints() -> list[str]:
    return sorted(path.stem for path in WEIGHTS_DIRECTORY.glob("*.safetensors"))


def list_bundled_models() -> list[str]:
    """Return the names that --model accepts."""
    return [name for name in list_bundled_checkpoints() if name != SEAMLINE_MODEL]


def get_checkpoint_path(name_or_path: str) -> Path:
    if name_or_path in list_bundled_checkpoints():
        return WEIGHTS_DIRECTORY / f"{name_or_path}.safetensors"
    return Path(name_or_path)
