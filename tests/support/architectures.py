"""Small models of many architectures, randomly initialised, each with inputs. Importing it needs torch."""

import torch
import transformers
from torch import nn


class ResidualBlock(nn.Module):
    """With the names that timm's and torchvision's ResNet checkpoints use."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    def __init__(self, width=64, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        for stage in range(4):
            own, stride = width << stage, 2 if stage else 1
            blocks = ResidualBlock(own // stride, own, stride), ResidualBlock(own, own, 1)
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.Mish()
        )
        self.middle = nn.Sequential(
            nn.AvgPool2d(2), nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.InstanceNorm2d(8)
        )
        self.up, self.resize = (
            nn.ConvTranspose2d(8, 4, 3, 2, 1, 1),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.last = nn.Sequential(nn.Conv2d(20, 4, 1), nn.PReLU(), nn.PixelShuffle(2))

    def forward(self, x):
        middle = self.middle(x := self.down(x))
        return self.last(torch.cat([x, self.up(middle), self.resize(middle)], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = (
            nn.LSTM(6, 8, batch_first=True, bidirectional=True),
            nn.GRU(16, 5, batch_first=True),
        )

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
IMAGES = {**TEXT, "image_size": 16, "patch_size": 4}
SEQUENCES = {
    "vocab_size": 99, "d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "use_cache": False,
}  # fmt: skip


def tokens(name="input_ids", length=9):
    return {name: torch.randint(3, 99, (2, length))}


def padded_tokens():
    return tokens() | {"attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()}


def pixels(size=16, name="pixel_values"):
    return {name: torch.randn(2, 3, size, size)}


def pairs():
    return padded_tokens() | tokens("decoder_input_ids", 5)


def configured(name, **options):
    model = getattr(transformers, name)
    return model(model.config_class(**options))


ARCHITECTURES = {
    "bart": lambda: (configured("BartModel", **SEQUENCES), pairs()),
    "bert": lambda: (configured("BertModel", **TEXT), padded_tokens()),
    "bloom": lambda: (
        configured("BloomForCausalLM", vocab_size=99, hidden_size=32, n_head=4, use_cache=False),
        padded_tokens(),
    ),
    "clip": lambda: (
        configured(
            "CLIPModel", text_config=TEXT | {"eos_token_id": 2, "bos_token_id": 1}, vision_config=IMAGES
        ),
        tokens() | pixels(),
    ),
    "convnext": lambda: (
        configured(
            "ConvNextModel", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5
        ),
        pixels(32),
    ),
    "deberta": lambda: (
        configured("DebertaV2Model", **TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]),
        padded_tokens(),
    ),
    "gemma2": lambda: (
        configured("Gemma2ForCausalLM", **DECODER, head_dim=8, sliding_window=4),
        padded_tokens(),
    ),
    "gpt2": lambda: (
        configured("GPT2LMHeadModel", vocab_size=99, n_embd=32, n_layer=2, n_head=4, use_cache=False),
        padded_tokens(),
    ),
    "gpt_neox": lambda: (configured("GPTNeoXForCausalLM", **TEXT, use_cache=False), tokens()),
    "llama": lambda: (configured("LlamaForCausalLM", **DECODER), tokens()),
    "mamba": lambda: (
        configured(
            "MambaModel", vocab_size=99, hidden_size=16, state_size=4, num_hidden_layers=1, use_cache=False
        ),
        tokens(length=5),
    ),
    "mobilenet": lambda: (
        configured("MobileNetV2Model", depth_multiplier=0.25, initializer_range=0.3),
        pixels(32),
    ),
    "qwen3": lambda: (configured("Qwen3ForCausalLM", **DECODER, head_dim=8), padded_tokens()),
    "recurrent": lambda: (Recurrent(), {"x": torch.randn(2, 3, 6)}),
    "resnet": lambda: (ResNet18(4, 10), pixels(32, "x")),
    "segformer": lambda: (
        configured(
            "SegformerForSemanticSegmentation",
            depths=[1] * 4,
            hidden_sizes=[8, 8, 16, 16],
            num_attention_heads=[1, 2, 2, 4],
            decoder_hidden_size=8,
        ),
        pixels(32),
    ),
    "swin": lambda: (
        configured(
            "SwinModel",
            image_size=32,
            patch_size=2,
            embed_dim=8,
            depths=[2, 2],
            num_heads=[2, 2],
            window_size=4,
        ),
        pixels(32),
    ),
    "t5": lambda: (
        configured(
            "T5Model", vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, use_cache=False
        ),
        pairs(),
    ),
    "transformer": lambda: (
        nn.Transformer(16, 2, 1, 1, 24, batch_first=True),
        {"src": torch.randn(2, 7, 16), "tgt": torch.randn(2, 5, 16)},
    ),
    "unet": lambda: (UNet(), pixels(8, "x")),
    "vit": lambda: (configured("ViTModel", **IMAGES), pixels()),
    "wav2vec2": lambda: (
        configured(
            "Wav2Vec2Model",
            **TEXT,
            conv_dim=[8, 8],
            conv_stride=[4, 2],
            conv_kernel=[8, 3],
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
        ),
        {"input_values": torch.randn(2, 100)},
    ),
}


def architecture(name):
    """The model in eval mode, with no bias or statistic left neutral; and its keyword arguments."""
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor)
    return model.eval(), inputs
