"""Scoring models, or other tools' results, on a directory of images."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.runner import Progress, ProgressCallback, ignore_progress
from tsdehaze.experiments.contact_sheet import MAX_ROWS, ContactSheet
from tsdehaze.experiments.image_io import extract_rgb, open_8bit_source
from tsdehaze.experiments.scores import Score
from tsdehaze.jobs.array import dehaze_array
from tsdehaze.learn.data.dataset import MANIFEST_FILE, LabelledImage, find_paired_files, list_labelled_images
from tsdehaze.metrics.agreement import compute_agreement
from tsdehaze.metrics.masks import find_valid_windows
from tsdehaze.metrics.no_reference import compute_no_reference_metrics
from tsdehaze.metrics.psnr import compute_psnr
from tsdehaze.metrics.ssim import SSIM_RADIUS, compute_ssim
from tsdehaze.nets.bundled import get_checkpoint_path
from tsdehaze.nets.registry import load_model
from tsdehaze.pipeline.preflight import check_output_paths
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.io.source import open_source

if TYPE_CHECKING:
    from tsdehaze.experiments.lpips import Lpips

INPUT_ROW = "input"
_MIN_IMAGE_SIZE = 16  # what the last stage of LPIPS needs; SSIM needs 11

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """`data` holds hazy/ and clear/, or unpaired images. With `clear`, each image is its own reference.

    `results` are directories of other tools' outputs, matched by stem. `every` is the subsampling stride.
    """

    data: Path
    models: Sequence[str] = ()
    results: Sequence[Path] = ()
    clear: bool = False
    every: int = 1
    device: str = "auto"
    output_paths: Sequence[Path | None] = ()  # that the caller will write; checked against the inputs
    agreement: bool = False  # also dehaze clear/, and score the two results against each other


class _Case(NamedTuple):
    image: LabelledImage
    reference: Path | None
    results: dict[str, Path]


def evaluate_methods(
    evaluation: Evaluation,
    *,
    lpips: Lpips | None = None,
    sheet: ContactSheet | None = None,
    progress_callback: ProgressCallback = ignore_progress,
) -> list[Score]:
    """Return a score per image and method, the input first. Models run as in `tsdehaze run`."""
    methods = [INPUT_ROW, *evaluation.models, *map(str, evaluation.results)]
    if len(set(methods)) < len(methods):
        raise OptionError(
            f"The methods {', '.join(methods)} contain a duplicate; pass each --model and --results once."
        )
    cases = _list_cases(evaluation)
    paths = [
        path for case in cases for path in (case.image.path, case.reference, *case.results.values()) if path
    ]
    has_existing_output = any(path and path.exists() for path in evaluation.output_paths)
    input_files = [file for path in paths for file in open_source(path).files] if has_existing_output else []
    manifests = [str(directory / MANIFEST_FILE) for path in paths for directory in path.parents[:3]]
    check_output_paths(
        evaluation.output_paths,
        [*input_files, *set(manifests), *(str(get_checkpoint_path(name)) for name in evaluation.models)],
    )
    if lpips and not cases[0].reference:
        raise OptionError(
            f"LPIPS needs references, and {evaluation.data} has no hazy/ and clear/; drop --lpips."
        )
    if evaluation.agreement and (evaluation.results or evaluation.clear or not cases[0].reference):
        raise OptionError(
            "--agreement runs each model on both hazy/ and clear/; give a directory of pairs, "
            "and no --results or --clear."
        )
    for name in evaluation.models:  # so that start-up is not timed
        model = load_model(name, evaluation.device)
        model(np.zeros((1, model.input_channels, 64, 64), np.float32))
    scores: list[Score] = []
    for index, case in enumerate(cases):
        progress_callback(Progress("eval", index, len(cases)))
        is_shown = len(scores) // len(methods) % -(-len(cases) // MAX_ROWS) == 0
        scores += _score_case(evaluation, case, lpips, sheet if is_shown else None)
    if not scores:
        raise InputError(
            f"No image in {evaluation.data} has enough valid pixels to score; check the nodata values."
        )
    progress_callback(Progress("eval", len(cases), len(cases)))
    return scores


def _list_cases(evaluation: Evaluation) -> list[_Case]:
    data = evaluation.data
    is_paired = (data / "hazy").is_dir() and not evaluation.clear
    labelled_images = list_labelled_images(data / "hazy" if is_paired else data)[:: evaluation.every]
    if not (labelled_images := [image for image in labelled_images if _is_scorable(image.path)]):
        raise InputError(
            f"{data} holds no 8-bit image of {_MIN_IMAGE_SIZE} px or more; pass a directory that does."
        )
    references: Sequence[Path | None] = [
        image.path if evaluation.clear else None for image in labelled_images
    ]
    if is_paired:
        references = find_paired_files(labelled_images, data / "clear")
    results = {
        str(directory): find_paired_files(labelled_images, directory) for directory in evaluation.results
    }
    return [
        _Case(image, references[index], {name: paths[index] for name, paths in results.items()})
        for index, image in enumerate(labelled_images)
    ]


def _is_scorable(path: Path) -> bool:
    profile = open_source(path).profile
    if not (is_supported := profile.dtype == "uint8" and min(profile.bounds.shape) >= _MIN_IMAGE_SIZE):
        log.warning("%s is skipped: scores need 8-bit images of %d px or more.", path, _MIN_IMAGE_SIZE)
    return is_supported


def _read_image(path: Path, expected_shape: tuple[int, ...] | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return (3, H, W) pixels and the (H, W) validity mask."""
    source = open_8bit_source(path)
    shape = source.profile.bounds.shape
    if expected_shape and shape != expected_shape:
        raise InputError(f"{path} has shape {shape}, but its input has shape {expected_shape}; replace it.")
    block = source.read(source.profile.bounds)
    return extract_rgb(block, source.profile), np.ones(shape, bool) if block.valid is None else block.valid


def _score_case(
    evaluation: Evaluation, case: _Case, lpips: Lpips | None, sheet: ContactSheet | None
) -> list[Score]:
    """Score the pixels that are valid in both the input and the reference.

    The masks of results are ignored, so that every method is scored on the same pixels.
    """
    path = case.image.path
    hazy, input_valid = _read_image(path)
    reference, reference_valid = (
        _read_image(case.reference, input_valid.shape) if case.reference else (None, input_valid)
    )
    valid = reference_valid & input_valid
    if not np.any(find_valid_windows(valid, SSIM_RADIUS)):
        log.warning("%s is skipped: it has no %d px square of valid pixels.", path, 2 * SSIM_RADIUS + 1)
        return []
    resolution = compute_ground_resolution(open_8bit_source(path).profile)
    dehaze_image = partial(dehaze_array, device=evaluation.device, resolution=resolution)
    images, timings = {INPUT_ROW: hazy}, {}
    for name in evaluation.models:
        start_time = time.perf_counter()
        images[name] = dehaze_image(hazy, valid=input_valid, model=name)
        timings[name] = {"seconds_per_mpx": (time.perf_counter() - start_time) * 1e6 / hazy[0].size}
    images |= {name: _read_image(result_path, valid.shape)[0] for name, result_path in case.results.items()}

    features = lpips.extract_features(reference * valid) if lpips and reference is not None else []
    scores, panels = [], []
    for name, image in images.items():
        caption = (path.stem if name == INPUT_ROW else name)[-36:]
        if reference is None:
            values = compute_no_reference_metrics(image, valid)
        else:
            values = {
                "psnr": compute_psnr(image, reference, valid),
                "ssim": compute_ssim(image, reference, valid),
            }
            caption += f"  {values['psnr']:.1f} dB"
            if evaluation.agreement:
                other_date = reference
                if name != INPUT_ROW:
                    other_date = dehaze_image(reference, valid=reference_valid, model=name)
                values |= compute_agreement(image, other_date, valid)
        if lpips:
            values["lpips_vgg"] = lpips.compute_distance(
                lpips.extract_features(image * valid), features, valid
            )
        scores.append(Score(name, case.image, values | timings.get(name, {})))
        panels.append((caption, image))
    if sheet:
        sheet.add_row(panels if reference is None else [*panels, ("reference", reference)])
    return scores
