"""Loading a model in the form that runs fastest on its device."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers

from probe_monitor.engine.checkpoint import Checkpoint
from probe_monitor.errors import ProbeMonitorError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Placement:
    """Where a model runs, and in what precision."""

    device: str
    """A torch device, or a `device_map` strategy such as `auto`."""
    dtype: str

    @staticmethod
    def choose(device: str | None = None, dtype: Any = None) -> "Placement":
        """Fill in what is not given. Half precision is several times slower than float32 on most CPUs."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if device is None or (device == "auto" and accelerator is None):
            device = accelerator.type if accelerator else "cpu"
        name = str(dtype or "auto").removeprefix("torch.")
        if name == "auto":
            old_gpu = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(
                including_emulation=False
            )
            name = "float32" if device == "cpu" else "float16" if old_gpu else "bfloat16"
        if name not in _DTYPES:
            raise ProbeMonitorError(f"Unknown dtype {name!r}. Choose auto, {', '.join(_DTYPES)}.")
        return Placement(str(device), name)


class PackedLinear(torch.nn.Module):
    """A float32 linear layer in oneDNN's blocked layout, twice as fast on the few rows of a decode step."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.weight.is_mkldnn:  # on first use, since an observer never runs the later blocks
            packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, None)
            self.weight = torch.nn.Parameter(packed, requires_grad=False)
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


def load_model(checkpoint: Checkpoint, placement: Placement, options: dict[str, Any]) -> Any:
    """`options` go to `from_pretrained`, but for `auto_model_class`."""
    options = dict(options)
    loader = getattr(transformers, options.pop("auto_model_class", "AutoModelForCausalLM"))
    transformers.logging.disable_progress_bar()
    model = loader.from_pretrained(
        checkpoint.weights_folder,
        dtype=_DTYPES[placement.dtype],
        device_map=placement.device,
        use_safetensors=True,
        trust_remote_code=checkpoint.trust_remote_code,
        **options,
    )
    return model.eval().requires_grad_(False)


def pack_linear_layers(model: Any) -> None:
    """Swap in `PackedLinear` where it applies. Only for models known to call their layers, not read them."""
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear:
                setattr(parent, name, PackedLinear(child))


def default_kv_bytes(model: Any) -> int:
    """Half of what the weights leave free on a GPU. Elsewhere a quarter of the free memory, up to 4 GiB."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.device.type == "cuda"}
    if gpus:
        return min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus) * len(gpus) // 2
    return min(psutil.virtual_memory().available // 4, 4 << 30)
