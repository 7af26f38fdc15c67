"""Time a token of GPT-2, executed as SASS on the software device, beside PyTorch on the same cores."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicCache, GPT2LMHeadModel

import wholeprog as wp
from benchmarks.harness import Row, best_of, seconds
from examples import gpt2

MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
TARGETS = ("sm_86", "sm_121")
PROMPT = "The meaning of life is"
WARM_UP = 6  # tokens, during which the device compiles its hot code
TIMED = 6


@contextmanager
def pinned_to(cores: set[int]) -> Iterator[None]:
    before, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
        torch.set_num_threads(threads)


def pytorch_tokens(model: Any, prompt: list[int]) -> Iterator[int]:
    """Greedily, with a key-value cache and none of `generate`'s overhead."""
    tokens, cache = torch.tensor([prompt]), DynamicCache()
    while True:
        with torch.inference_mode():
            tokens = model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)
        yield int(tokens)


def one_token(tokens: Iterator[int], decoded: list[int]) -> Callable[[], None]:
    decoded += itertools.islice(tokens, WARM_UP)
    return lambda: decoded.append(next(tokens))


def seconds_a_token(name: str, model: Any, target: str, clock: Callable[[], float]) -> list[float]:
    """Ours, and PyTorch's."""
    folder = gpt2.find_model(name)
    config, prompt = gpt2.read_config(folder), gpt2.read_tokenizer(folder).encode(PROMPT).ids
    ours: list[int] = []
    theirs: list[int] = []
    with wp.open_device("software", target) as device:
        program = device.load(gpt2.plan_step(config).realize(target))
        gpt2.load_weights(program, config, folder)
        times = best_of(
            one_token(gpt2.generate(program, prompt, WARM_UP + TIMED + 1), ours),
            one_token(pytorch_tokens(model, prompt), theirs),
            repeats=TIMED,
            clock=clock,
        )
    assert ours == theirs, f"{name} on {target} decodes other tokens than PyTorch"
    return times


def rows() -> Iterator[Row]:
    cores = os.sched_getaffinity(0)
    for name in MODELS:
        model = GPT2LMHeadModel.from_pretrained(gpt2.find_model(name)).eval()
        for target in TARGETS:
            with pinned_to({min(cores)}):
                ours, on_one_core = seconds_a_token(name, model, target, time.process_time)
            yield row(f"{name}, {target}, one core (CPU time)", ours, on_one_core)
            if len(cores) > 1:
                with pinned_to(cores):
                    ours, theirs = seconds_a_token(name, model, target, time.perf_counter)
                # On a busy machine PyTorch's threads wait for each other, which would flatter us.
                yield row(f"{name}, {target}, {len(cores)} cores (wall time)", ours, min(theirs, on_one_core))


def row(name: str, ours: float, theirs: float) -> Row:
    return Row(
        name, ours / theirs, "x PyTorch", f"{seconds(ours)} a token; PyTorch {seconds(theirs)}", at_most=25
    )
