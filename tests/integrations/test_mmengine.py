import copy
from types import SimpleNamespace

import pytest
import torch
from diffusers import UNet2DConditionModel
from mmengine.logging import MMLogger
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn

from paraminit import LPGroupNorm, LPLayerNorm, NoEffectWarning
from paraminit.integrations.mmengine import FastNormHook
from tests.ranks import run_ranks


class Diffusion(BaseModel):
    def __init__(self):
        super().__init__()
        self.unet = UNet2DConditionModel(
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            mid_block_type=None,
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=8,
            attention_head_dim=2,
        )

    def forward(self, image, text, mode):
        return {"loss": (self.unet(image, 1, text).sample - image).square().mean()}


def train_with_runner(folder):
    torch.manual_seed(0)
    model = Diffusion()
    before = copy.deepcopy(model)
    data = [{"image": torch.randn(4, 4, 4), "text": torch.randn(3, 8)} for _ in range(4)]
    runner = Runner(
        model=model,
        work_dir=str(folder),
        train_dataloader=torch.utils.data.DataLoader(data, batch_size=2),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "Adam", "lr": 0.01}},
        custom_hooks=[{"type": "FastNormHook", "fuse_gn": True}],
        launcher="pytorch",
        env_cfg={"dist_cfg": {"backend": "gloo"}},
        cfg={"model_wrapper_cfg": {"type": "MMDistributedDataParallel", "device_ids": None}},
        log_level="ERROR",
    )
    runner.train()
    assert runner.model.module is model
    pairs = zip(before.modules(), model.modules(), strict=True)
    return [
        (type(new), not torch.equal(old.weight, new.weight.cpu()))
        for old, new in pairs
        if isinstance(old, nn.GroupNorm | nn.LayerNorm)
    ]


def test_a_runner_trains_the_changed_norms_of_a_unet(tmp_path):
    (norms,) = run_ranks(1, train_with_runner, tmp_path)
    assert set(norms) == {(LPGroupNorm, True), (LPLayerNorm, True)}


ENCODERS = ["text_encoder", "text_encoder_one", "text_encoder_two"]
PARTS = ["unet", "transformer", "controlnet", *ENCODERS, "vae"]


def changes(parts, **options):
    """For each changed norm, whether it was fused."""
    model = nn.ModuleDict(
        {part: nn.ModuleDict({"ln": nn.LayerNorm(4), "gn": nn.GroupNorm(2, 4)}) for part in parts}
    )
    runner = SimpleNamespace(model=nn.DataParallel(model), logger=MMLogger.get_current_instance())
    FastNormHook(**options).before_train(runner)
    changed = {n: m for n, m in model.named_modules() if isinstance(m, LPGroupNorm | LPLayerNorm)}
    return {name: hasattr(module, "_kernels") for name, module in changed.items()}


def test_the_defaults_fuse_the_main_layernorms_and_lower_the_groupnorms():
    expected = {"unet.ln": True, "unet.gn": False, "controlnet.ln": True, "controlnet.gn": False}
    assert changes(PARTS) == expected


def test_a_transformer_stands_in_for_a_missing_unet():
    assert changes(["transformer", "vae"]) == {"transformer.ln": True}


def test_each_option_can_be_turned():
    fused = ["unet.gn", "controlnet.gn", *(f"{part}.ln" for part in ENCODERS)]
    options = {"fuse_main_ln": False, "fuse_gn": True, "fuse_text_encoder_ln": True}
    assert changes(PARTS, **options) == dict.fromkeys(fused, True)


def test_a_model_without_those_parts_gets_a_warning():
    with pytest.warns(NoEffectWarning, match="FastNormHook changed no norm"):
        assert changes(["vae"]) == {}
