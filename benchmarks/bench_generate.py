"""Time a token of examples/generate.py, executed as SASS on the software device, beside PyTorch."""

from __future__ import annotations

import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import wholeprog as wp
from benchmarks.bench_gpt2 import pinned_to, pytorch_tokens
from benchmarks.harness import Row, seconds
from examples import generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = ("sm_86", "sm_121")
PROMPT = "Once"  # one token, so that a submission only decodes
WARM_UP = 24  # tokens, during which the device compiles its hot code
TOKENS = 8
ROUNDS = 3


def ours_a_token(program: wp.Program, prompt: list[int]) -> tuple[float, list[int]]:
    start = time.process_time()
    tokens = list(generate.generate(program, prompt, TOKENS))
    return (time.process_time() - start) / len(tokens), tokens


def pytorch_a_token(model: Any, prompt: list[int]) -> tuple[float, list[int]]:
    start = time.process_time()
    tokens = list(itertools.islice(pytorch_tokens(model, prompt), TOKENS))
    return (time.process_time() - start) / TOKENS, tokens


def rows() -> Iterator[Row]:
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)
    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
        plan, weights = generate.plan_generation(model, generate.LEAST_CONTEXT)
        for target in TARGETS:
            with pinned_to({min(os.sched_getaffinity(0))}), wp.open_device("software", target) as device:
                program = device.load(plan.realize(target, dispatch="graph"))
                program.update(weights)
                list(generate.generate(program, prompt, WARM_UP))
                rounds = [
                    (ours_a_token(program, prompt), pytorch_a_token(model, prompt)) for _ in range(ROUNDS)
                ]
            assert dtype != "float32" or all(ours[1] == theirs[1] for ours, theirs in rounds), (
                "the tokens differ"
            )
            ours, theirs = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
            detail = f"{seconds(ours)} a token; PyTorch {seconds(theirs)}"
            yield Row(
                f"SmolLM2-135M, {dtype}, {target}, one core", ours / theirs, "x PyTorch", detail, at_most=3
            )
