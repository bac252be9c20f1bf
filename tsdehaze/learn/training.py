"""The training loop."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from tsdehaze.core.errors import ModelError, OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.runner import Progress, ProgressCallback, ignore_progress
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.exposure import LINEAR_LEVEL
from tsdehaze.learn.data.loader import BatchLoader, sample_validation_batches
from tsdehaze.learn.data.real_data import RealData, split_real_data
from tsdehaze.learn.data.samplers import compute_data_digest, create_sampler, split_dataset
from tsdehaze.learn.losses import compute_squared_error, compute_window_errors
from tsdehaze.learn.plot import plot_curves
from tsdehaze.learn.recipe import Recipe
from tsdehaze.learn.trainer import Trainer
from tsdehaze.metrics.psnr import convert_mse_to_psnr
from tsdehaze.nets.checkpoint import ModelConfig, read_model_config
from tsdehaze.nets.devices import resolve_device
from tsdehaze.nets.networks import save_network
from tsdehaze.nets.registry import find_checkpoint
from tsdehaze.nets.tensor_file import read_tensors, write_tensors

WEIGHTS_FILE = "model.safetensors"
STATE_FILE = "state.safetensors"
LOG_FILE = "log.json"
PLOT_FILE = "loss.png"
_STATE_KEY = "tsdehaze training state"
_STATE_VERSION = 1
_LOG_VERSION = 1
_MAX_SAVE_INTERVAL_SECONDS = 300


class TrainingLogEntry(NamedTuple):
    """The mean loss since the previous entry, and the validation PSNR if any scenes are held out."""

    step: int
    seconds: float
    loss: float
    psnr: float | None

    def __str__(self) -> str:
        score = "" if self.psnr is None else f", validation {self.psnr:.2f} dB"
        return f"step {self.step}, {self.seconds:.0f} s: loss {self.loss:.5f}{score}"


@dataclass
class _TrainingRun:
    recipe: Recipe
    data_directory: Path
    data_digest: str
    output_directory: Path
    device: str
    trainer: Trainer
    start_config: ModelConfig | None
    real_data: RealData
    log_entries: list[TrainingLogEntry] = field(default_factory=list)

    @property
    def _identity(self) -> dict[str, object]:
        return {"recipe": asdict(self.recipe), "data": self.data_directory.resolve().name}

    def load_checkpoint(self) -> None:
        path = self.output_directory / STATE_FILE
        metadata, tensors = read_tensors(path, _STATE_KEY, _STATE_VERSION, lambda fields, version: fields)
        if "data_digest" in metadata:
            is_same_data = metadata["data_digest"] == self.data_digest
        else:  # a state of release 0.1.0 has only the directory's name
            is_same_data = metadata["identity"]["data"] == self._identity["data"]
        # A state lacks the keys that were added after it was written; they have their defaults.
        stored_recipe = asdict(Recipe("aod")) | metadata["identity"]["recipe"]
        if not is_same_data or stored_recipe != self._identity["recipe"]:
            raise OutputError(
                f"{self.output_directory} holds an unfinished run of another recipe or data set; "
                "choose another --out, or pass --overwrite to start again."
            )
        self.trainer.load_state_dict(tensors)
        self.log_entries = [TrainingLogEntry(*entry) for entry in metadata["records"]]

    def save_checkpoint(self) -> None:
        recipe, last_entry = self.recipe, self.log_entries[-1]
        haze = {"pairs": "paired images", "seamlines": "synthetic seamlines"}.get(
            recipe.samples, f"{recipe.haze} haze on {recipe.samples}"
        )
        if pair_count := sum(map(len, self.real_data)):
            haze += f", and the haze of {pair_count} real pairs"
        start = self.start_config or ModelConfig(recipe.architecture)
        history_line = (
            f"On {self.device}, {recipe.optimiser}: {last_entry.step:,} steps of {recipe.batch} windows of "
            f"{recipe.window} px in {last_entry.seconds:.0f} s, {haze}"
        )
        config = ModelConfig(
            recipe.architecture,
            recipe.options,
            recipe.max_scale,
            recipe.summary,
            [*start.history, history_line],
            recipe.licence,
            least_window=recipe.least_window,
            linear_level=LINEAR_LEVEL if recipe.exposure == "normalised" else 0.0,
        )
        metadata = {"identity": self._identity, "data_digest": self.data_digest, "records": self.log_entries}
        write_tensors(
            self.output_directory / STATE_FILE,
            self.trainer.state_dict(),
            _STATE_KEY,
            _STATE_VERSION,
            metadata,
        )
        save_network(self.output_directory / WEIGHTS_FILE, self.trainer.ema_network, config)
        log = {
            "format_version": _LOG_VERSION,
            **self._identity,
            "records": [entry._asdict() for entry in self.log_entries],
        }
        write_atomically(self.output_directory / LOG_FILE, json.dumps(log, indent=1))
        curves = {
            "training loss": [(entry.step, entry.loss) for entry in self.log_entries],
            "validation PSNR (dB)": [
                (entry.step, entry.psnr) for entry in self.log_entries if entry.psnr is not None
            ],
        }
        plot_curves(self.output_directory / PLOT_FILE, curves)


@torch.no_grad()
def _compute_validation_psnr(network: nn.Module, batches: Sequence[Batch]) -> float | None:
    errors = [
        compute_window_errors(compute_squared_error(network(batch.inputs), batch), batch) for batch in batches
    ]
    return float(convert_mse_to_psnr(torch.cat(errors).cpu().numpy()).mean()) if errors else None


def _check_output_directory(output_directory: Path, overwrite: bool) -> bool:
    """Return whether `output_directory` holds a resumable run. Raise if it holds a finished one."""
    if overwrite:
        return False
    if (output_directory / STATE_FILE).exists():
        return True
    for name in (WEIGHTS_FILE, LOG_FILE, PLOT_FILE):
        if (output_directory / name).exists():
            raise OutputError(
                f"{output_directory / name} exists; choose another --out, or pass --overwrite to replace it."
            )
    return False


def train_network(
    recipe: Recipe,
    data_directory: Path,
    output_directory: Path,
    *,
    pair_directories: Sequence[Path] = (),
    veil_directories: Sequence[Path] = (),
    device: str = "auto",
    overwrite: bool = False,
    progress_callback: ProgressCallback = ignore_progress,
    log_callback: Callable[[TrainingLogEntry], None] = lambda entry: None,
) -> list[TrainingLogEntry]:
    """Train until `recipe.steps` or `recipe.seconds` is reached.

    `pair_directories` and `veil_directories` each hold hazy/ and clear/; see `RealData`. An interrupted run in
    `output_directory` resumes from its last log entry.
    """
    is_resuming = _check_output_directory(output_directory, overwrite)
    device = resolve_device(device)
    torch.backends.cudnn.benchmark = not recipe.least_window  # autotuning repeats for every window size
    training_images, validation_images = split_dataset(recipe, data_directory)
    real_training, real_validation = real_splits = split_real_data(recipe, pair_directories, veil_directories)
    run = _TrainingRun(
        recipe,
        data_directory,
        compute_data_digest(recipe, data_directory, training_images + validation_images, real_splits),
        output_directory,
        device,
        Trainer(recipe, device),
        read_model_config(find_checkpoint(recipe.start)) if recipe.start else None,
        real_training,
    )
    if is_resuming:
        run.load_checkpoint()
    with translate_os_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    loader = BatchLoader(
        recipe, create_sampler(recipe, data_directory, training_images, device, real_training), device
    )
    validation = []
    if validation_images:
        validation = sample_validation_batches(
            recipe, create_sampler(recipe, data_directory, validation_images, device, real_validation), device
        )

    step, seconds = run.log_entries[-1][:2] if run.log_entries else (0, 0.0)
    start_time, saved_at, losses = time.monotonic() - seconds, seconds, []

    def get_progress(total_steps: int = recipe.steps) -> float:
        return max(step / total_steps, seconds / recipe.seconds if recipe.seconds else 0)

    while get_progress() < 1:
        schedule_progress = get_progress(max(recipe.steps, recipe.decay_steps))
        losses.append(run.trainer.train_step(loader.get_batch(step), step, schedule_progress))
        step, seconds = step + 1, time.monotonic() - start_time
        if (
            step % recipe.validate_every == 0
            or get_progress() >= 1
            or seconds - saved_at > _MAX_SAVE_INTERVAL_SECONDS
        ):
            loss = torch.stack(losses).mean()
            if not loss.isfinite():
                raise ModelError(
                    f"The run in {output_directory} diverged by step {step}; lower the recipe's rate."
                )
            # Another process may have written to the directory since the first check.
            if not run.log_entries and _check_output_directory(output_directory, overwrite):
                raise OutputError(f"Another run has started in {output_directory}; choose another --out.")
            run.log_entries.append(
                TrainingLogEntry(
                    step, seconds, float(loss), _compute_validation_psnr(run.trainer.ema_network, validation)
                )
            )
            run.save_checkpoint()
            log_callback(run.log_entries[-1])
            saved_at, losses = seconds, []
        # Under a budget in seconds, the total is extrapolated from the rate so far.
        expected_steps = step if get_progress() >= 1 else max(round(step / get_progress()), step + 1)
        progress_callback(Progress("train", step, expected_steps))
    with translate_os_errors(output_directory):
        (output_directory / STATE_FILE).unlink()
    return run.log_entries
