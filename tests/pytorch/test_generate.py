"""examples/generate.py, against transformers' own generation."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import wholeprog as wp
from examples import generate
from tests.support.architectures import DECODER, configured

pytestmark = pytest.mark.long
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small(name="LlamaForCausalLM", **options):
    torch.manual_seed(0)
    model = configured(
        name, **DECODER | {"initializer_range": 0.3, "max_position_embeddings": 80} | options
    ).eval()
    model.generation_config.eos_token_id = None
    return model


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    found = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return found[0, len(prompt) :].tolist()


def prompt_of(length):
    return np.random.default_rng(length).integers(3, 99, length).tolist()


@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("LlamaForCausalLM", {}, "sm_86"),
        ("Qwen3ForCausalLM", {"head_dim": 16, "tie_word_embeddings": True}, "sm_121"),
        ("MistralForCausalLM", {"sliding_window": 7}, "sm_121"),
    ],
)
def test_one_plan_gives_the_greedy_tokens_after_any_prompt(name, options, target):
    model = small(name, **options)
    with wp.open_device("software", target, check=True) as device:
        program = generate.load_generation(device, model, 80)
        for length in (75, 1, 2, 33, 34):
            assert list(generate.generate(program, prompt_of(length), 6)) == greedy(
                model, prompt_of(length), 6
            )
        assert list(generate.generate(program, [5], 0)) == []


def test_no_layer_runs_after_the_end_token():
    model, prompt = small(), prompt_of(4)
    expected = greedy(model, prompt, 3)
    model.generation_config.eos_token_id = [98, expected[-1]]

    def state_after(count):
        assert list(generate.generate(program, prompt, count)) == expected
        return program["position"].get(), program["keys0"].get().tobytes()

    with wp.open_device("software", "sm_86") as device:
        program = generate.load_generation(device, model, 80)
        assert state_after(3) == state_after(70)
        assert not program["keys0"].get()[generate.CHUNK :].any()


def test_sampling_follows_the_seed_and_keeps_to_the_nucleus():
    model, prompt = small(), prompt_of(3)
    chances, order = model(torch.tensor([prompt])).logits[0, -1].softmax(0).sort(descending=True)
    nucleus = set(order[chances.cumsum(0) - chances < 0.5].tolist())
    with wp.open_device("software", "sm_86") as device:
        program = generate.load_generation(device, model, 80)
        drawn = [
            next(iter([*generate.generate(program, prompt, 1, 1.0, 0.5, seed % 20)])) for seed in range(40)
        ]
    assert drawn[:20] == drawn[20:]
    assert len(set(drawn)) > 1
    assert set(drawn) <= nucleus


def test_the_command_on_a_folder(tmp_path, capsys):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(99)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (model := small()).save_pretrained(tmp_path)
    common = ["--model", str(tmp_path), "--prompt", "w5 w7"]
    generate.main([*common, "--tokens", "3"])
    assert capsys.readouterr().out == " ".join(f"w{n}" for n in [5, 7, *greedy(model, [5, 7], 3)]) + "\n"
    generate.main(
        [*common, "--tokens", "3", "--dtype", "bfloat16", "--temperature", "0.7", "--target", "sm_121"]
    )
    assert len(capsys.readouterr().out.split()) == 5

    for arguments, words in [
        (["--tokens", "80"], "context holds 80"),
        (["--tokens", "-1"], "negative"),
        (["--top-p", "0"], "--top-p"),
        (["--temperature", "nan"], "--temperature"),
        (["--prompt", ""], "empty"),
        (["--target", "sm_1"], "sm_1"),
        (["--model", str(tmp_path / "absent")], "no model or folder"),
    ]:
        with pytest.raises(SystemExit, match=words):
            generate.main([*common, *arguments])


@pytest.mark.parametrize("target", ["sm_86", "sm_121"])
def test_smollm2(target, capsys):
    prompt = "The capital of France is"
    generate.main(["--model", SMOL, "--prompt", prompt, "--tokens", "12", "--target", target])
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = tokenizer.decode(greedy(model, tokenizer.encode(prompt), 12), skip_special_tokens=True)
    assert capsys.readouterr().out == f"{prompt}{expected}\n"
