"""`from_pretrained` and its relatives, with each of their arguments."""

import diffusers
import huggingface_hub
import peft
import pytest
import torch
import transformers
from accelerate import init_empty_weights, load_checkpoint_in_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from paraminit import InitContext, NotMaterializedError, is_lazy
from tests import oracle
from tests.oracle import assert_same, lazily, llama, plainly
from tests.weights.deferral.common import assert_loads_lazily, mixtral, slow_parameters


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    torch.manual_seed(1)
    model = llama()
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(root / "llama")
    model.config.save_pretrained(root / "bin")
    torch.save(model.state_dict(), root / "bin" / "pytorch_model.bin")
    llama().save_pretrained(root / "shards", max_shard_size="20KB")
    llama().half().save_pretrained(root / "llama", variant="fp16")
    model.save_pretrained(root / "llama")
    mixtral().save_pretrained(root / "mixtral")
    return root


CALLS = {
    "plain": ("llama", {}),
    "dtype": ("llama", {"dtype": torch.bfloat16}),
    "subfolder": ("", {"subfolder": "shards"}),
    "variant": ("llama", {"variant": "fp16", "dtype": "float32"}),
    "mismatched": ("llama", {"vocab_size": 120, "ignore_mismatched_sizes": True}),
    "more layers": ("llama", {"num_hidden_layers": 3}),
    "device_map": ("llama", {"device_map": "cpu"}),
    "device_map by name": ("shards", {"device_map": {"": torch.device("cpu")}}),
    "merged experts": ("mixtral", {"dtype": torch.bfloat16}),
}


@pytest.mark.parametrize("call", CALLS)
def test_each_argument_keeps_its_meaning(saved, call):
    folder, options = CALLS[call]
    _, report = assert_loads_lazily(
        lambda: AutoModelForCausalLM.from_pretrained(saved / folder, **options)
    )
    assert not slow_parameters(report)


def test_a_bin_file_is_read_only_to_compare_its_tie(saved):
    tie = 2 * 101 * 32 * 4
    assert_loads_lazily(lambda: AutoModelForCausalLM.from_pretrained(saved / "bin"), reads=tie)


def test_a_revision_is_read_from_its_own_snapshot(tmp_path):
    repository = tmp_path / "models--someone--llama"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("older", "b" * 40)):
        llama().save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": "older"}
    model, _ = assert_loads_lazily(
        lambda: AutoModelForCausalLM.from_pretrained("someone/llama", **options)
    )
    assert_same(model, AutoModelForCausalLM.from_pretrained(repository / "snapshots" / commit))


def test_a_new_head_and_the_generation_config_are_those_of_the_plain_call(saved):
    assert_loads_lazily(lambda: AutoModelForSequenceClassification.from_pretrained(saved / "llama"))
    model = lazily(lambda: AutoModelForCausalLM.from_pretrained(saved / "llama"))
    assert model.generation_config.temperature == 0.25


def test_what_a_model_keeps_in_float32_stays_there(tmp_path):
    oracle.t5().save_pretrained(tmp_path)
    cls = transformers.T5ForConditionalGeneration
    model, _ = assert_loads_lazily(lambda: cls.from_pretrained(tmp_path, dtype=torch.float16))
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}


def test_a_tie_whose_two_stored_tensors_differ_is_undone(tmp_path):
    llama(tie_word_embeddings=False).save_pretrained(tmp_path)
    llama().config.save_pretrained(tmp_path)
    tie = 2 * 101 * 32 * 4
    model, _ = assert_loads_lazily(lambda: AutoModelForCausalLM.from_pretrained(tmp_path), tie)
    assert model.lm_head.weight is not model.model.embed_tokens.weight


def test_disable_mmap_reads_the_file_now_and_the_report_says_so(saved):
    options = {"disable_mmap": True, "dtype": torch.bfloat16}
    model, report = assert_loads_lazily(
        lambda: AutoModelForCausalLM.from_pretrained(saved / "llama", **options)
    )
    assert len(slow_parameters(report)) == len(list(model.parameters()))
    assert "disable_mmap" in report["model.norm.weight"].slow_path


def test_a_block_that_is_not_lazy_ends_with_values(saved):
    with InitContext():
        model = AutoModelForCausalLM.from_pretrained(saved / "mixtral")
    assert_same(model, AutoModelForCausalLM.from_pretrained(saved / "mixtral"))


def test_the_folder_of_an_adapter_loads_with_its_base(saved, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(saved / "llama")
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    assert_loads_lazily(lambda: AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_loads_lazily(lambda: peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        ({}, {}),
        ({"max_shard_size": "300KB"}, {"torch_dtype": torch.bfloat16}),
        ({"safe_serialization": False}, {"use_safetensors": False}),
        ({"variant": "ema"}, {"variant": "ema", "low_cpu_mem_usage": False}),
        ({}, {"device_map": "cpu"}),
    ],
)
def test_diffusers(tmp_path, saving, loading):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(block_out_channels=(32,), layers_per_block=1, **blocks)
    unet.save_pretrained(tmp_path, **saving)
    assert_loads_lazily(lambda: diffusers.UNet2DModel.from_pretrained(tmp_path, **loading))


def test_a_diffusers_pipeline(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(block_out_channels=(32,), layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    assert_loads_lazily(lambda: diffusers.DiffusionPipeline.from_pretrained(tmp_path).unet)


def test_accelerates_empty_weights_and_its_loader(saved):
    def load():
        with init_empty_weights():
            model = llama()
        load_checkpoint_in_model(model, saved / "shards", device_map={"": "cpu"})
        model.tie_weights()
        return model

    assert_loads_lazily(load)


class Shared(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)


def test_the_hubs_mixin(tmp_path):
    Shared(width=5).save_pretrained(tmp_path)
    assert_loads_lazily(lambda: Shared.from_pretrained(tmp_path))


def test_a_frozen_table_can_be_looked_up_before_it_has_values():
    plain, table = (build(lambda: nn.Embedding(5, 3)) for build in (plainly, lazily))
    with pytest.raises(NotMaterializedError):
        table(torch.tensor([1]))
    assert torch.equal(table.requires_grad_(False)(torch.tensor([4, 1])), plain.weight[[4, 1]])
    assert is_lazy(table)


@pytest.mark.parametrize("tied", [False, True])
def test_merging_an_adapter_sees_ties_without_filling_them(tmp_path, tied):
    llama(tie_word_embeddings=tied).save_pretrained(tmp_path)

    def merge():
        base = AutoModelForCausalLM.from_pretrained(tmp_path)
        base.config.tie_word_embeddings = True
        return peft.get_peft_model(base, peft.LoraConfig()).merge_and_unload()

    assert assert_loads_lazily(merge)[0].config.tie_word_embeddings is tied
