"""The model args of `probed/`."""

from datetime import date
from functools import cached_property
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError, field_validator

from probe_monitor.episodes.episode import ChatOptions
from probe_monitor.errors import ProbeMonitorError

_REFUSED = {
    "hidden_states": "Attach a probe with probe=, or keep activations for training with collect=true.",
    "tokenizer_call_args": "Prompts are never padded or cut. To change their form, use chat_template.",
}


class ProbedArgs(BaseModel, extra="allow", protected_namespaces=(), coerce_numbers_to_str=True):
    """Those of `hf/`, and a few more. Any not listed here go to `from_pretrained`."""

    engine: Literal["local", "vllm"] = "local"
    model_path: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    device: str | None = Field(None, validation_alias=AliasChoices("device", "device_map"))
    dtype: Any = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    tokenizer: str | None = Field(None, validation_alias=AliasChoices("tokenizer", "tokenizer_path"))
    chat_template: str | None = None
    use_chat_template: bool = True
    enable_thinking: bool | None = None
    do_sample: bool = True
    generation_config: str = "auto"
    """`auto` for the model's own sampling settings, `default` for none, or a folder or id that has some."""
    batch_size: int = Field(256, gt=0)
    """The most requests in one step."""
    kv_cache_gb: float | None = Field(None, gt=0)
    collect: bool = False
    """Keep each turn's activations in the cache, so that `train` on this run's log needs no second pass."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _rejoin(cls, value: Any) -> Any:
        """Inspect's `-M` splits a value at its commas."""
        return ",".join(value) if isinstance(value, list) else value

    @staticmethod
    def read(args: dict[str, Any]) -> "ProbedArgs":
        for name, advice in _REFUSED.items():
            if args.get(name):
                raise ProbeMonitorError(f"probed/ does not take the model arg {name}. {advice}")
        try:
            return ProbedArgs.model_validate(
                {name: value for name, value in args.items() if value is not None and name not in _REFUSED}
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise ProbeMonitorError(
                f"The model arg {first['loc'][0]}={first['input']!r} cannot be used. {first['msg']}."
            ) from error

    @cached_property
    def chat(self) -> ChatOptions:
        given = self.model_dump(include=set(ChatOptions.model_fields) - {"date"})
        return ChatOptions(**given, date=date.today().isoformat())
