"""Loading a model in the form that runs fastest on its device."""

import os
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
import transformers

from probe_monitor.engine.checkpoint import Checkpoint, digest_of
from probe_monitor.engine.local.linear import uses_onednn
from probe_monitor.engine.local.runner import packable
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import ModelIdentity

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_NEUTRAL_OPTIONS = {
    *("attn_implementation", "experts_implementation", "use_kernels", "use_cache", "auto_model_class"),
    *("low_cpu_mem_usage", "max_memory", "offload_buffers", "offload_folder", "offload_state_dict"),
    *("cache_dir", "force_download", "local_files_only", "proxies", "token", "weights_only"),
}
"""The options of `from_pretrained` that are known to leave the activations as they are."""
_CAPS_WITHOUT_BFLOAT16 = {
    "SSE41",
    "AVX",
    "AVX2",
    "AVX2_VNNI",
    "AVX2_VNNI_2",
    "AVX512_CORE",
    "AVX512_CORE_VNNI",
}


@dataclass(frozen=True)
class Placement:
    """Where a model runs, and in what precision."""

    device: str
    """A torch device, or a `device_map` strategy such as `auto`."""
    dtype: str

    @staticmethod
    def choose(device: str | None = None, dtype: Any = None) -> "Placement":
        """Fill in what is not given. Any CPU gets float32, so that generated text is the same on all."""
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

    def for_observer(self, config: Any) -> "Placement":
        """The fastest precision for reading other models' turns.

        That is bfloat16 on a CPU that has it, if the model takes the fast path, whose residual stream stays
        in float32, and was saved in bfloat16, so that no weight is rounded.
        """
        suits_model = packable(config) and config.dtype == torch.bfloat16
        if self.device == "cpu" and suits_model and cpu_has_bfloat16():
            return replace(self, dtype="bfloat16")
        return self


def cpu_has_bfloat16() -> bool:
    """Whether oneDNN will use bfloat16 instructions. Without them it is slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return (
        any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
        and cap.upper() not in _CAPS_WITHOUT_BFLOAT16
        and uses_onednn(torch.device("cpu"), torch.bfloat16)
    )


def loaded_identity(checkpoint: Checkpoint, options: dict[str, Any]) -> ModelIdentity:
    """The model that `load_model` gives. Options such as quantisation make it another one."""
    identity = checkpoint.identity
    changes = {name: value for name, value in options.items() if name not in _NEUTRAL_OPTIONS}
    if not changes:
        return identity
    name = f"{identity.name} with {', '.join(changes)}"
    fingerprint = digest_of([identity.fingerprint, changes])
    return identity.model_copy(update={"name": name, "fingerprint": fingerprint})


def load_model(checkpoint: Checkpoint, placement: Placement, options: dict[str, Any]) -> Any:
    """`options` go to `from_pretrained`, but for `auto_model_class`."""
    if checkpoint.has_adapter and not transformers.utils.is_peft_available():
        raise ProbeMonitorError(
            f"{checkpoint.name} has an adapter, which would be ignored. Run `pip install peft`, or remove it."
        )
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


def default_kv_bytes(model: Any) -> int:
    """Half of what the weights leave free on a GPU. Elsewhere a quarter of the free memory, up to 4 GiB."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.device.type == "cuda"}
    if gpus:
        return min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus) * len(gpus) // 2
    return min(psutil.virtual_memory().available // 4, 4 << 30)
