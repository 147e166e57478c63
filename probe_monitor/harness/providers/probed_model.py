"""One call to `probed/`: from Inspect's request to the engine's, and back."""

import asyncio
import time
from dataclasses import replace
from typing import Any

from inspect_ai.model import (
    ChatCompletionChoice,
    GenerateConfig,
    Logprob,
    Logprobs,
    ModelOutput,
    ModelUsage,
    StopReason,
    TopLogprob,
)
from inspect_ai.tool import ToolInfo
from transformers import GenerationConfig

from probe_monitor.engine.chat.rendering import open_renderer
from probe_monitor.engine.chat.reply import parse_reply
from probe_monitor.engine.checkpoint import open_checkpoint
from probe_monitor.engine.local.engine import EngineOptions, open_engine
from probe_monitor.engine.local.generation import Completion
from probe_monitor.engine.local.sampling import Sampling
from probe_monitor.engine.local.weights import Placement
from probe_monitor.engine.sources import LocalSource, Source
from probe_monitor.engine.vllm import VllmSource
from probe_monitor.episodes.episode import SAMPLED_KEY, Sampled
from probe_monitor.harness.gate.watching import GenerateRequest
from probe_monitor.harness.providers.probed_args import ProbedArgs
from probe_monitor.probes.trace import NOTHING_READABLE, Trace
from probe_monitor.probes.watch import Watch

_TOP_K = 50
"""What transformers, and so `hf/`, samples from when nobody says otherwise."""


class ProbedModel:
    """A model's tokenizer, its sampling defaults and the source that runs it."""

    def __init__(self, name: str, args: ProbedArgs, base_url: str | None, api_key: str | None) -> None:
        self._name = name
        self._args = args
        token = api_key if args.engine == "local" else None
        self._checkpoint = open_checkpoint(
            args.model_path or name, args.revision, token, args.trust_remote_code
        )
        self.renderer = open_renderer(self._checkpoint, args.chat)
        self._template_digest = self._checkpoint.template_digest(args.chat)
        self._defaults = self._checkpoint.generation_config
        if args.generation_config == "default":
            self._defaults = GenerationConfig()
        elif args.generation_config != "auto":
            self._defaults = GenerationConfig.from_pretrained(args.generation_config)
        self.source: Source = (
            self._local_source()
            if args.engine == "local"
            else VllmSource(self._checkpoint, name, base_url, api_key)
        )

    def _local_source(self) -> LocalSource:
        args = self._args
        options = EngineOptions(
            Placement.choose(args.device, args.dtype),
            kv_bytes=int(args.kv_cache_gb * 2**30) if args.kv_cache_gb else None,
            max_running=args.batch_size,
            loader=args.model_extra or {},
        )
        return LocalSource(open_engine(self._checkpoint, options), args.collect)

    async def generate(
        self, request: GenerateRequest, watches: list[Watch]
    ) -> tuple[ModelOutput, dict[str, Trace]]:
        input, tools, tool_choice, config = request
        for watch in watches:
            watch.probe.check_template(self._template_digest)
        began = time.monotonic()
        opening = self.renderer.template.opening(tools, tool_choice)
        prompt = await asyncio.to_thread(self.renderer.prompt, input, tools, opening)
        room = self.source.context - len(prompt)
        if room <= 0:
            return self._too_long(len(prompt), watches)

        settings = self._sampling(config, room)
        # Only the first choice becomes the agent's turn, so only it is watched.
        completions = await asyncio.gather(
            *(
                self.source.complete(
                    prompt,
                    replace(settings, seed=None if config.seed is None else config.seed + index),
                    self.renderer.detokenizer(input, prompt, opening),
                    [] if index else watches,
                )
                for index in range(config.num_choices or 1)
            )
        )
        generated = sum(len(completion.tokens.ids) for completion in completions)
        output = ModelOutput(
            model=self._name,
            choices=[self._choice(completion, tools, config, room) for completion in completions],
            usage=ModelUsage(
                input_tokens=len(prompt), output_tokens=generated, total_tokens=len(prompt) + generated
            ),
            time=time.monotonic() - began,
            metadata=self._metadata(completions[0].tokens.ids, opening),
        )
        return output, completions[0].traces

    def _too_long(self, length: int, watches: list[Watch]) -> tuple[ModelOutput, dict[str, Trace]]:
        reason = f"The prompt has {length} tokens, and {self._name} has room for {self.source.context}."
        output = ModelOutput.from_content(self._name, reason, stop_reason="model_length")
        output.metadata = self._metadata([], "")
        return output, {watch.probe.name: watch.unread(NOTHING_READABLE) for watch in watches}

    def _metadata(self, token_ids: list[int], opening: str) -> dict[str, Any]:
        sampled = Sampled(
            fingerprint=self.source.fingerprint, token_ids=token_ids, opening=opening, chat=self._args.chat
        )
        return {SAMPLED_KEY: sampled.model_dump(exclude_none=True)}

    def _sampling(self, config: GenerateConfig, room: int) -> Sampling:
        def setting(name: str, otherwise: Any = None) -> Any:
            choices = getattr(config, name, None), getattr(self._defaults, name, None)
            return next((value for value in choices if value is not None), otherwise)

        return Sampling(
            max_tokens=min(config.max_tokens or room, room),
            temperature=setting("temperature", 1.0) if self._args.do_sample else 0.0,
            top_k=max(setting("top_k", _TOP_K), 0),
            top_p=setting("top_p"),
            min_p=setting("min_p"),
            repetition_penalty=setting("repetition_penalty", 1.0),
            frequency_penalty=config.frequency_penalty or 0.0,
            presence_penalty=config.presence_penalty or 0.0,
            logit_bias=config.logit_bias or {},
            stop=tuple(stop for stop in config.stop_seqs or () if stop),
            top_logprobs=(config.top_logprobs or 0) if config.logprobs else 0,
        )

    def _choice(
        self, completion: Completion, tools: list[ToolInfo], config: GenerateConfig, room: int
    ) -> ChatCompletionChoice:
        template = self.renderer.template
        text = ("<think>" if template.opens_thinking else "") + completion.text
        halted = completion.ending == "flag"
        message = parse_reply(text, template.dialect, [] if halted else tools, self.renderer.without_special)
        message.model = self._name
        if message.tool_calls and config.parallel_tool_calls is False:
            del message.tool_calls[1:]
        reason: StopReason = "tool_calls" if message.tool_calls else "stop"
        if halted:
            reason = "content_filter"
        elif completion.ending == "max_tokens":
            reason = "model_length" if len(completion.tokens.ids) == room else "max_tokens"
        logprobs = self._logprobs(completion) if config.logprobs else None
        return ChatCompletionChoice(message=message, stop_reason=reason, logprobs=logprobs)

    def _logprobs(self, completion: Completion) -> Logprobs:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text = self.renderer.tokenizer.decode([token])
            return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

        content = [
            Logprob(**entry(*pair)) for pair in zip(completion.tokens.ids, completion.logprobs, strict=True)
        ]
        for logprob, alternatives in zip(content, completion.alternatives, strict=False):
            logprob.top_logprobs = [TopLogprob(**entry(*pair)) for pair in alternatives]
        return Logprobs(content=content)
