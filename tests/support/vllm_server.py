"""A loopback server that answers as vLLM with vllm-lens does, from a plain transformers model."""

import runpy
import socket
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, HTTPException
from transformers import AutoTokenizer

from support.engine import plain_pass

SERIALISER = Path(sys.prefix) / "vllm-lens/vllm_lens/_helpers/_serialize.py"
"""Put there by `make install`."""


def _generate(folder, tokenizer, request):
    random = np.random.default_rng(request.get("seed"))
    bias = {int(token): value for token, value in (request.get("logit_bias") or {}).items()}
    ids, logprobs, tops = [], [], []
    while len(ids) < request["max_tokens"]:
        raw = plain_pass(folder, request["prompt"] + ids)[1][-1]
        scores = raw + request.get("temperature", 1.0) * random.gumbel(size=len(raw))
        scores[list(bias)] += list(bias.values())
        ids.append(int(scores.argmax()))
        logprobs.append(float(raw[ids[-1]]))
        listed = [ids[-1], *np.argsort(-raw)[: request.get("logprobs", 0)]]
        tops.append({f"token_id:{token}": float(raw[token]) for token in listed})
        stopped = any(stop in tokenizer.decode(ids) for stop in request.get("stop", []))
        if stopped or ids[-1] == tokenizer.eos_token_id:
            return ids, logprobs, tops, "stop"
    return ids, logprobs, tops, "length"


@contextmanager
def vllm_server(folder, name=None, lens=True, dtype=torch.float32, busy=0, preempt=lambda prompt: ()):
    """Yields the base URL. The first `busy` completions get a 503.

    `preempt` gives, for a capture's prompt, the length of each run that is cut short before the whole one.
    """
    serialize = runpy.run_path(str(SERIALISER))["serialize_activations"]
    tokenizer, app, refusals = AutoTokenizer.from_pretrained(folder), FastAPI(), [None] * busy
    lock = threading.Lock()

    @app.get("/v1/models")
    def models():
        return {"data": [{"id": name or folder, "max_model_len": 4097}]}

    @app.post("/v1/completions")
    def completions(request: dict):
        if refusals:
            raise HTTPException(503, refusals.pop())
        with lock:
            ids, logprobs, tops, reason = _generate(folder, tokenizer, request)
            choice = {"finish_reason": reason, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}
            reply = {"choices": [choice | {"token_ids": ids if request.get("return_token_ids") else None}]}
            layers = request.get("vllm_xargs", {}).get("output_residual_stream")
            if lens and layers:
                states = torch.tensor(plain_pass(folder, request["prompt"] + ids[:-1])[0][:, sorted(layers)])
                runs = [*(states[:length] for length in preempt(request["prompt"])), states]
                # Each run is in another batch, and so rounds differently.
                states = torch.cat([run * (1 + 0.01 * index) for index, run in enumerate(runs)])[
                    : len(states)
                ]
                reply["activations"] = serialize({"residual_stream": states.transpose(0, 1).to(dtype)})
        return reply

    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()
