"""Whole models: many architectures, six with real weights, and training. `-s` prints the figures."""

import copy

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import wholeprog as wp
import wholeprog.tensor as wt
from tests.support.architectures import ARCHITECTURES, ResNet18, architecture
from tests.support.pytorch_models import assert_matches_pytorch, run_exported
from tests.support.tensors import TARGETS, buffer
from wholeprog.pytorch import export

pytestmark = pytest.mark.long


@pytest.mark.parametrize(("name", "target"), [(name, TARGETS[n % 2]) for n, name in enumerate(ARCHITECTURES)])
def test_architecture(name, target):
    module, inputs = architecture(name)
    assert_matches_pytorch(module, target=target, tolerance=2e-4, **inputs)


def resnet(name):
    module = ResNet18()
    module.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    return module, {"x": torch.randn(1, 3, 224, 224)}


def pretrained(kind, inputs, **options):
    def load(name):
        return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options), inputs(name)

    return load


def sentence(name):
    text = "The quick brown fox jumps over the lazy dog, and runs away."
    return dict(transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))


def translation(name):
    return sentence(name) | {"decoder_input_ids": torch.tensor([[0, 644, 4598, 229]])}


def speech(_):
    return {
        "input_features": torch.randn(1, 80, 3000) / 2,
        "decoder_input_ids": torch.tensor([[50258, 50259, 50359]]),
    }


# How each is loaded, Inductor's launches for it, and the most megabytes of scratch that it may take.
REAL = {
    "timm/resnet18.a1_in1k": (resnet, 48, 12),
    "sentence-transformers/all-MiniLM-L6-v2": (pretrained("AutoModel", sentence), 79, None),
    "google/vit-base-patch16-224": (
        pretrained(
            "AutoModelForImageClassification", lambda _: {"pixel_values": torch.randn(1, 3, 224, 224)}
        ),
        161,
        None,
    ),
    "google-t5/t5-small": (pretrained("AutoModelForSeq2SeqLM", translation, use_cache=False), 219, None),
    "openai/whisper-tiny": (pretrained("AutoModelForSpeechSeq2Seq", speech, use_cache=False), None, 40),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        pretrained("AutoModelForCausalLM", sentence, use_cache=False),
        485,
        None,
    ),
}


def first(result):
    return (result if isinstance(result, torch.Tensor) else result[0]).detach().float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", REAL)
def test_real_weights(name, dtype, request):
    if "resnet18" in name and dtype == torch.bfloat16:
        request.applymarker(pytest.mark.xfail(reason="0.033 from float32, and PyTorch 0.031", strict=True))
    load, most_launches, most_scratch = REAL[name]
    torch.manual_seed(0)
    module, inputs = load(name)
    with torch.no_grad():
        exact, allowed = first(module.eval()(**inputs)), 1e-3
        if dtype == torch.bfloat16:
            # As from_pretrained does, this leaves rotary frequencies alone.
            for parameter in module.parameters():
                parameter.data = parameter.data.to(dtype)
            module = module.to(dtype) if isinstance(module, ResNet18) else module
            inputs = {
                key: each.to(dtype) if each.is_floating_point() else each for key, each in inputs.items()
            }
            allowed = (first(module(**inputs)) - exact).square().mean().sqrt()
    model = export(module, (), inputs)
    storages = wp.Plan(model.schedule).realize("sm_86").description.storages
    scratch = sum(each.size for each in storages if each.name == "<temporaries>" or "#" in each.name) / 1e6
    print(f"\n{name} {dtype}: {model.schedule.launch_count} launches, {scratch:.1f} MB of scratch")
    for target in TARGETS:
        error = first(run_exported(model, target=target, **inputs)) - exact
        distance = error.abs().max() if dtype == torch.float32 else error.square().mean().sqrt()
        print(f"  {target}: {distance:.2g} from float32, of {allowed:.2g} allowed")
        assert distance <= allowed
    if dtype == torch.float32 or "SmolLM2" in name:
        assert most_launches is None or model.schedule.launch_count <= most_launches
    assert most_scratch is None or scratch <= most_scratch


class LanguageLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, _ = architecture("llama")

    def forward(self, tokens, labels):
        return self.model(tokens, labels=labels).loss


class ImageLoss(nn.Module):
    def __init__(self):
        super().__init__()
        first = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
        second = [nn.Conv2d(8, 16, 3, 2, groups=2, bias=False), nn.BatchNorm2d(16), nn.SiLU()]
        self.layers = nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.layers(images), labels)


def text_batches():
    tokens = torch.randint(0, 99, (10, 2, 9))
    return tokens, tokens.masked_fill(tokens < 20, -100)


@pytest.mark.parametrize(
    ("loss", "batches", "target"),
    [
        (LanguageLoss, text_batches, "sm_121"),
        (ImageLoss, lambda: (torch.randn(10, 6, 3, 12, 12), torch.randint(0, 5, (10, 6))), "sm_86"),
    ],
    ids=["llama", "cnn"],
)
def test_ten_adamw_steps_in_one_plan(loss, batches, target):
    torch.manual_seed(0)
    module, (x, y) = loss().train(), batches()
    model, losses = export(module, (x[0], y[0])), wp.Buffer("losses", np.float32, 10)
    data = buffer("data", x.numpy()), buffer("answers", y.numpy())
    adamw = wt.Adam(3e-3, weight_decay=0.1)
    training = wt.train(
        lambda step: model.record(*(each[step] for each in data)), model.parameters, adamw, losses
    )
    result = wp.run(wp.Plan(training).realize(target, dispatch="graph"), model.weights)

    module, expected = copy.deepcopy(module), []
    optimizer = torch.optim.AdamW(module.parameters(), 3e-3, weight_decay=0.1)
    for batch in zip(x, y, strict=True):
        optimizer.zero_grad()
        expected.append(module(*batch))
        expected[-1].backward()
        optimizer.step()
    distance = np.abs(result["losses"] - torch.stack(expected).detach().numpy()).max()
    print(f"\n{training.launch_count // 10} launches a step; the losses are within {distance:.2g}")
    assert distance < 1e-3
    for name, trained in module.state_dict().items():
        np.testing.assert_allclose(result[name], trained, atol=2e-3, err_msg=name)
