"""A Llama-family language model from transformers, as one plan that generates with one submission.

python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "The capital of France is"

The plan reads the prompt into the key-value cache, and then decodes until the end token. The device decides
when to stop; the host only watches the tokens appear.
"""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import wholeprog as wp
import wholeprog.tensor as wt
from wholeprog import kernels

try:
    import torch
    import transformers

    import wholeprog.pytorch
except ModuleNotFoundError as missing:
    sys.exit(f"generate: it needs {missing.name}: pip install 'wholeprog[pytorch,examples]'")

CHUNK = 32  # tokens of the prompt that go through the model together
LEAST_CONTEXT = 1024
UNWRITTEN = -1


class Refusal(Exception):
    """A mistake of the user's, which needs no traceback."""


@torch.library.custom_op("generate::attend", mutates_args=())
def attend(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    first: torch.Tensor,
    scale: float,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    """Attention of (tokens, heads, depth) queries, from position `first` on, over a cache laid out alike.

    PyTorch's own attention would read the whole cache and mask it. This one stops at each query's position.
    """
    seen = torch.arange(len(keys)) <= first + torch.arange(len(q))[:, None]
    operands = (each.transpose(0, 1) for each in (q, keys, values))
    mask = seen if mask is None else seen & mask
    out = torch.nn.functional.scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)
    return out.transpose(0, 1).contiguous()


@attend.register_fake
def attend_shape(q: Any, keys: Any, values: Any, *_: Any) -> Any:
    return q.new_empty(*q.shape[:2], values.shape[2])


@wholeprog.pytorch.implements(torch.ops.generate.attend.default)
def attend_on_the_device(
    q: wt.Tensor, keys: wt.Tensor, values: wt.Tensor, first: wt.Tensor, scale: float, mask: Any
) -> wt.Tensor:
    return wt.attention(q, keys, values, causal=True, offset=first, scale=scale, mask=mask, heads_first=False)


class Cached(torch.nn.Module):
    """transformers' model, with a cache in buffers. It takes tokens, and the position of the first."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        config = model.config
        depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self.model, self.context = model, context
        for layer in range(config.num_hidden_layers):
            for name in ("keys", "values"):
                self.register_buffer(f"{name}{layer}", torch.zeros(context, heads, depth, dtype=model.dtype))

    def forward(self, tokens: Any, first: Any) -> Any:
        positions = first + torch.arange(tokens.shape[0])

        def attention(layer: Any, q: Any, k: Any, v: Any, _: Any, scaling: float, **options: Any) -> Any:
            if any(options.get(name) is not None for name in ("softcap", "s_aux")):
                raise Refusal("its attention caps its scores or has sinks, unlike Llama's")
            keys, values = (self.get_buffer(f"{name}{layer.layer_idx}") for name in ("keys", "values"))
            keys.index_copy_(0, positions, k[0].transpose(0, 1))
            values.index_copy_(0, positions, v[0].transpose(0, 1))
            window = options.get("sliding_window") or self.context
            near = torch.arange(self.context) > positions[:, None] - window if window < self.context else None
            return attend(q[0].transpose(0, 1), keys, values, first, scaling, near)[None], None

        transformers.AttentionInterface.register("cached", attention)
        before, self.model.config._attn_implementation = self.model.config._attn_implementation, "cached"
        try:
            return self.model(
                tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=1
            ).logits[0]
        finally:
            self.model.config._attn_implementation = before


def plan_generation(model: Any, context: int) -> tuple[wp.Plan, dict[str, Any]]:
    """The plan, for any prompt and continuation that fit in `context` together; and its weights."""
    cached = Cached(model, context)  # Both exports name the same weights and cache, and so share them.
    chunk, step = (
        wholeprog.pytorch.export(cached, (torch.zeros(count, dtype=torch.int64), torch.tensor(0)))
        for count in (CHUNK, 1)
    )
    if not {f"keys{layer}" for layer in range(model.config.num_hidden_layers)} <= step.weights.keys():
        raise Refusal(f"a {model.config.model_type!r} model does not attend in every layer as Llama does")

    prompt_length, count = wp.Scalar("prompt_length", np.int32), wp.Scalar("count", np.int32)
    temperature, top_p = wp.Scalar("temperature", np.float32), wp.Scalar("top_p", np.float32)
    seed = wp.Scalar("seed", np.uint64)
    tokens = wp.Buffer("text", np.int64, context + 1, init=None)
    position, ended = wp.Buffer("position", np.int64, ()), wp.Buffer("ended", bool, ())
    here = wt.asarray(position)

    # The last chunk runs past the prompt. Decoding writes those rows of the cache again before it reads them.
    _, cache = chunk.record(wt.take(tokens, here + wt.arange(CHUNK)), here)
    read_chunk = wt.assign({**cache, position: here + CHUNK})

    logits, cache = step.record(wt.take(tokens, here)[None], here)
    with wt.named("next token"):
        token = wt.call(
            lambda *views: kernels.sample(*views, temperature=temperature, top_p=top_p),
            logits,
            wt.uniform(1, seed, here),
            shape=1,
            dtype=np.int64,
        )
        end_tokens = np.array(
            model.generation_config.eos_token_id if model.generation_config.eos_token_id is not None else [],
            np.int64,
        )
        is_end = wt.any(token == end_tokens)
        decode = wt.assign(
            {**cache, tokens: wt.scatter(tokens, here + 1, token[0]), position: here + 1, ended: is_end}
        )

    schedule = wt.assign({position: 0, ended: False})
    schedule += wp.repeat(
        (prompt_length + CHUNK - 2) // CHUNK, lambda _: read_chunk, most=-(-context // CHUNK)
    )
    schedule += wt.assign({position: prompt_length - 1})
    schedule += wp.repeat(count, lambda _: decode, most=context, until=ended)
    return wp.Plan(
        wp.declare(*chunk.buffers.values(), *step.buffers.values()) + schedule
    ), chunk.weights | step.weights


def load_generation(device: wp.Device, model: Any, context: int) -> wp.Program:
    plan, weights = plan_generation(model, context)
    program = device.load(plan.realize(device.target, dispatch="graph"))
    program.update(weights)
    return program


def generate(
    program: wp.Program,
    prompt: Sequence[int],
    count: int,
    temperature: float = 0,
    top_p: float = 1,
    seed: int = 0,
) -> Iterator[int]:
    """Submits once, and yields each token as the device writes it. The last may be the end token."""
    text = np.full(program["text"].shape, UNWRITTEN)
    text[: len(prompt)] = prompt
    settings = {"temperature": temperature, "top_p": top_p, "seed": seed}
    program.update({"text": text, "prompt_length": len(prompt), "count": count, **settings})
    submission, seen, done = program.submit(), len(prompt), False
    while not done:
        done = submission.done
        for token in program["text"].get(wait=False)[seen:].tolist():
            if token == UNWRITTEN:
                break
            seen += 1
            yield token
    submission.wait()


def as_text(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """What the tokens add to the prompt. A character may span tokens, so all is decoded again each time."""
    so_far = list(prompt)
    shown = text = tokenizer.decode(so_far, skip_special_tokens=True)
    for token in tokens:
        so_far.append(token)
        text = tokenizer.decode(so_far, skip_special_tokens=True)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[len(shown) :]
            shown = text
    yield text[len(shown) :]


def loaded(what: Any, name: str, **options: Any) -> Any:
    try:
        return what.from_pretrained(os.path.expanduser(name), **options)
    except Exception as error:  # transformers passes on the errors of every library that it reads with
        raise Refusal(
            f"{name!r} is no model or folder that can be loaded: {str(error).strip().splitlines()[0]}"
        ) from None


def context_for(prompt: Sequence[int], count: int, config: Any) -> int:
    """How many positions the cache needs. The last token is never read."""
    needed, most = len(prompt) + count - 1, getattr(config, "max_position_embeddings", math.inf)
    if not prompt:
        raise Refusal("the prompt is empty, and the model has no token to begin with")
    if max(prompt) >= config.vocab_size:
        raise Refusal(f"the prompt has the token {max(prompt)}, and the model knows {config.vocab_size}")
    if needed > most:
        raise Refusal(
            f"the context holds {most} tokens, too few for a prompt of {len(prompt)} and {count} more"
        )
    return int(min(max(needed, LEAST_CONTEXT), most))


def run(options: argparse.Namespace) -> None:
    for name, valid, rule in [
        ("tokens", options.tokens >= 0, "cannot be negative"),
        ("temperature", 0 <= options.temperature < math.inf, "must be 0 or more"),
        ("top_p", 0 < options.top_p <= 1, "must be above 0 and at most 1"),
        ("seed", 0 <= options.seed < 2**64, "must fit in 64 bits with no sign"),
    ]:
        if not valid:
            raise Refusal(f"--{name.replace('_', '-')} is {getattr(options, name)}, and {rule}")
    transformers.logging.disable_progress_bar()
    with wp.open_device(
        options.device, options.target or ("sm_86" if options.device == "software" else None)
    ) as device:
        config = loaded(
            transformers.AutoConfig, options.model
        )  # Mistakes are found before the long download.
        tokenizer = loaded(transformers.AutoTokenizer, options.model)
        try:
            prompt = tokenizer.encode(options.prompt.encode().decode())
        except UnicodeError:
            raise Refusal("the prompt is not valid UTF-8") from None
        prompt = prompt or [each for each in [tokenizer.bos_token_id] if each is not None]
        context = context_for(prompt, options.tokens, config)
        model = loaded(transformers.AutoModelForCausalLM, options.model, dtype=getattr(torch, options.dtype))
        program = load_generation(device, model, context)

        print(options.prompt, end="", flush=True)
        tokens = generate(program, prompt, options.tokens, options.temperature, options.top_p, options.seed)
        for text in as_text(tokenizer, prompt, tokens):
            print(text, end="", flush=True)
        print()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continue a prompt with a Llama-family model.")
    add = parser.add_argument
    add(
        "--model", required=True, metavar="NAME_OR_FOLDER", help="such as HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    add("--prompt", required=True, metavar="TEXT", help="taken as it is, with no chat template")
    add("--tokens", type=int, default=20, metavar="N", help="the most to add (default: 20)")
    add("--target", help="sm_86 or sm_121 (default: the GPU's, or sm_86)")
    add("--device", default="software", choices=["software", "nvidia"])
    add("--dtype", default="float32", choices=["bfloat16", "float32"])
    add("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    add("--top-p", type=float, default=1.0, help="sample among the likeliest tokens that have this share")
    add("--seed", type=int, default=0)
    try:
        run(parser.parse_args(arguments))
    except (Refusal, wp.Error, OSError) as error:
        sys.exit(f"generate: {error}")


if __name__ == "__main__":
    for interruption in (signal.SIGINT, signal.SIGPIPE):  # Ctrl-C and `| head` end it with no traceback
        signal.signal(interruption, signal.SIG_DFL)
    main()
