import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from skimage import filters, measure, metrics

from tests.rasters import make_clear_image
from tsdehaze.core.errors import ModelError
from tsdehaze.experiments.lpips import STAGES, load_lpips
from tsdehaze.experiments.scores import Score, format_csv, format_json, format_table, summarise_scores
from tsdehaze.learn.data.dataset import LabelledImage
from tsdehaze.metrics.no_reference import compute_no_reference_metrics
from tsdehaze.metrics.psnr import compute_psnr
from tsdehaze.metrics.ssim import compute_ssim
from tsdehaze.nets.bundled import WEIGHTS_DIRECTORY


@pytest.fixture
def pair():
    clear = make_clear_image(48, 72)
    return (clear * 0.7 + np.random.default_rng(0).uniform(40, 70, clear.shape)).astype(np.uint8), clear


def test_psnr_and_ssim_match_scikit_image(pair):
    assert compute_psnr(*pair) == pytest.approx(metrics.peak_signal_noise_ratio(*pair), abs=1e-4)
    expected = metrics.structural_similarity(
        *pair, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
    assert compute_ssim(*pair) == pytest.approx(expected, abs=1e-5)
    assert compute_psnr(pair[0], pair[0]) == 50


def test_scores_without_a_reference(pair):
    ramp = np.broadcast_to(np.arange(0, 128, 2, np.uint8), (3, 20, 64))
    expected = {"mean_gradient": 2**0.5, "edge_strength": 16, "entropy": 6, "variance": 1365}
    assert compute_no_reference_metrics(ramp) == pytest.approx(expected, rel=1e-4)
    grey = pair[0][0]
    actual = compute_no_reference_metrics(np.stack([grey] * 3))
    assert actual["entropy"] == pytest.approx(measure.shannon_entropy(grey))
    assert actual["edge_strength"] == pytest.approx(
        filters.sobel(grey * 32**0.5)[1:-1, 1:-1].mean(), rel=1e-4
    )


def test_lpips_grows_with_the_difference(pair, tmp_path):
    torch.manual_seed(0)
    backbone, in_channels = {}, 3
    for stage, width in zip(STAGES, (64, 128, 256, 512, 512), strict=True):
        for index in stage:
            out_channels = width if index == stage[-1] else 8
            backbone |= torch.nn.Conv2d(in_channels, out_channels, 3).state_dict(prefix=f"features.{index}.")
            in_channels = out_channels
    save_file(backbone, tmp_path / "vgg.safetensors")
    lpips = load_lpips(tmp_path / "vgg.safetensors")
    hazy, clear = pair
    same, near, far = (
        lpips.compute_distance(lpips.extract_features(image), lpips.extract_features(clear))
        for image in (clear, hazy // 2 + clear // 2, hazy)
    )
    assert 0 == same < near < far
    valid = np.broadcast_to(np.arange(72) < 24, (48, 72))
    features = [lpips.extract_features(image * valid) for image in pair]
    assert lpips.compute_distance(*features, valid) > 1.5 * lpips.compute_distance(*features)
    with pytest.raises(ModelError, match="--vgg"):
        load_lpips(WEIGHTS_DIRECTORY / "aod.safetensors")


def test_summaries_by_group_in_every_format():
    labels = [("=1+1", 16.0, 20.0), ("=1+1", 1.9, 30.0), ("", None, 40.0)]
    scores = [
        Score("m", LabelledImage(Path("a"), "s", "", terrain, metres), {"psnr": value})
        for terrain, metres, value in labels
    ]
    summaries = summarise_scores(scores, ["terrain", "resolution"])
    means = [(summary.group, summary.values["psnr"]) for summary in summaries]
    assert means == [("all", 30), ("=1+1", 25), ("unknown", 40), ("2 m", 30), ("16 m", 20), ("unknown", 40)]
    assert list(csv.DictReader(io.StringIO(format_csv(summaries))))[1]["group"] == "'=1+1"
    assert json.loads(format_json(summaries))["scores"][0]["values"] == {"psnr": 30, "psnr_p5": 21}
    assert format_table(summaries).splitlines()[2].replace(" ", "") == "|all|m|3|30.00|21.00|"
