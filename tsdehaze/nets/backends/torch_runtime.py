"""Running a network through torch, on the CPU or a GPU."""

import numpy as np
import torch
from torch import Tensor, nn

from tsdehaze.core.errors import ModelError
from tsdehaze.nets.backends.torch_threads import limit_to_calling_thread


class TorchRuntime:
    """With `use_float16`, convolutions run in float16. Sums with the input stay in float32."""

    def __init__(self, network: nn.Module, device: str, use_float16: bool = False) -> None:
        self._network = network.eval().to(device)
        self._device, self._use_float16 = device, use_float16
        # On a CPU, batching increases memory use but not throughput.
        self.max_batch_size = 1 if device == "cpu" else 1024

    @limit_to_calling_thread()
    def __call__(self, batch: np.ndarray) -> np.ndarray:
        results = []
        while len(batch):
            sub_batch = batch[: self.max_batch_size]
            try:
                results.append(self._run_batch(sub_batch))
                batch = batch[len(sub_batch) :]
            except torch.cuda.OutOfMemoryError as error:
                if len(sub_batch) == 1:
                    raise ModelError(
                        f"One window of shape {sub_batch.shape[1:]} does not fit in GPU memory; "
                        "use a smaller --tile or --device cpu."
                    ) from error
                self.max_batch_size = len(sub_batch) // 2
        return np.concatenate(results)

    @torch.inference_mode()
    def _run_batch(self, batch: np.ndarray) -> np.ndarray:
        tensor = self._copy_to_host(torch.from_numpy(batch)).to(self._device, non_blocking=True)
        tensor = tensor.contiguous(memory_format=torch.channels_last)
        with torch.autocast(self._device, torch.float16, self._use_float16):
            result = self._network(tensor)
        return self._copy_to_host(result).numpy()

    def _copy_to_host(self, values: Tensor) -> Tensor:
        """Return a float32 copy, in pinned memory if the device is CUDA."""
        return torch.empty(values.shape, pin_memory=self._device == "cuda").copy_(values)
