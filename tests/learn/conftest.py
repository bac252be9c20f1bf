import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Six clear tiles of three scenes, with a manifest."""
    directory = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    rows = ["file,scene,terrain,gsd_m"]
    for index in range(6):
        patches = Image.fromarray(rng.integers(0, 200, (12, 12, 3), np.uint8))
        patches.resize((72, 48 + 8 * index), Image.Resampling.NEAREST).save(directory / f"tile{index}.png")
        rows.append(f"tile{index}.png,scene{index // 2},city,0.5")
    (directory / "manifest.csv").write_text("\n".join(rows))
    return directory
