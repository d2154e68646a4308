"""A spread of the architectures that `make sweep` covers in full."""

from functools import partial

import pytest
from torch.distributed.tensor import Shard

from benchmarks import models
from paraminit import InitContext, materialize, shard
from tests.sweep.check import check, check_pretrained, playing
from tests.sweep.zoo import builder

TRANSFORMERS = """
    AlbertForPreTraining BartForCausalLM BeitModel BloomForCausalLM CLIPModel ConvNextModel
    DebertaV2ForMaskedLM Dinov2Model ElectraForPreTraining FalconForCausalLM GPTNeoXForCausalLM
    GptOssForCausalLM JambaForCausalLM MambaForCausalLM MarianForCausalLM MixtralForCausalLM
    MobileNetV2Model ModernBertModel OlmoeForCausalLM PhiForCausalLM Qwen3ForCausalLM
    RwkvForCausalLM SwinModel ViTMAEForPreTraining Wav2Vec2ForPreTraining WhisperForCausalLM
"""
DIFFUSERS = """
    AutoencoderKL CogVideoXTransformer3DModel ControlNetModel DiTTransformer2DModel
    FluxTransformer2DModel UNet2DModel
"""
NAMES = [f"transformers.{name}" for name in TRANSFORMERS.split()]
NAMES += [f"diffusers.{name}" for name in DIFFUSERS.split()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [*NAMES[::2], *(pytest.param(name, marks=pytest.mark.slow) for name in NAMES[1::2])]
)
def test_the_architecture_is_exact_whole_and_as_one_rank_of_three(name):
    assert check(builder(name), rank=NAMES.index(name) % 3).tensors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES[::4])
def test_the_architecture_loads_lazily_and_exactly(name):
    assert check_pretrained(builder(name), rank=NAMES.index(name) % 3).tensors


@pytest.mark.parametrize("model", [partial(models.llama, "70B"), models.mixtral, models.flux])
def test_full_size_models_need_no_whole_parameter(model):
    lazy = InitContext(lazy=True)(model())()
    with playing(0, 2048) as mesh:
        # On its first dimension, a stack of 8 experts would give this rank a whole one.
        shard(lazy, mesh=mesh, shard_placement_fn=lambda p: Shard(int(p.dim() == 3)))
        report = materialize(lazy)
    assert [entry.name for entry in report.slow if entry.kind == "parameter"] == []
