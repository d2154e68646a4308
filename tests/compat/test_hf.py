import inspect
import re
from unittest import mock

import pytest
import torch

from paraminit._compat import hf
from paraminit.parallel import styles

transformers = pytest.importorskip("transformers")


def test_transformers_models_declare_their_lists_where_we_look():
    assert "LlamaDecoderLayer" in getattr(transformers.LlamaForCausalLM, hf.BLOCK_CLASSES)
    assert "wo" in getattr(transformers.T5PreTrainedModel, hf.PRECISE_LISTS[0])
    assert hasattr(transformers.PreTrainedModel, hf.PRECISE_LISTS[1])
    assert getattr(transformers.T5ForConditionalGeneration, hf.IGNORED_KEYS)
    ties = getattr(transformers.LlamaForCausalLM, hf.TIED_KEYS)
    assert ties == {"lm_head.weight": "model.embed_tokens.weight"}


def test_diffusers_models_declare_their_lists_where_we_look():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel
    assert "FluxTransformerBlock" in getattr(model, hf.BLOCK_CLASSES)
    assert hasattr(model, hf.PRECISE_LISTS[0])
    assert "norm" in getattr(model, hf.PRECISE_LISTS[2])


def test_the_conversion_tables_merge_a_mixture_of_experts():
    config = transformers.MixtralConfig(
        vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1
    )
    model = transformers.MixtralForCausalLM(config)
    library, renamings, converters = hf.conversion_tables(model)
    names, key = model.state_dict(), "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    name, pattern = library.rename_source_key(key, renamings, converters, "model", names)
    assert name in names
    converter = next(each for each in converters if pattern in each.source_patterns)
    assert callable(converter.add_tensor) and callable(converter.convert)
    assert sorted(["e.10", "e.9"], key=library.dot_natural_key) == ["e.9", "e.10"]


def test_safetensors_takes_the_steps_that_a_block_replaces(tmp_path, monkeypatch):
    library = pytest.importorskip("safetensors.torch")
    layer, path = torch.nn.Linear(2, 2), tmp_path / "layer.safetensors"
    library.save_model(layer, path)
    for name in (hf.TENSORS_FROM_BYTES, hf.FIND_TIES):
        monkeypatch.setattr(library, name, mock.Mock(wraps=getattr(library, name)))
    library.load(path.read_bytes())
    library.load_model(layer, path)
    getattr(library, hf.TENSORS_FROM_BYTES).assert_called_once()
    assert list(getattr(library, hf.FIND_TIES).call_args.args[0]) == ["weight", "bias"]


def test_peft_only_compares_the_addresses_that_it_asks_for():
    module = pytest.importorskip("peft.tuners.tuners_utils")
    assert hf.only_compares_addresses(module.__name__)
    source = inspect.getsource(module)
    compared = re.findall(r"\.data_ptr\(\) [!=]= \w+\.data_ptr\(\)", source)
    assert source.count("data_ptr") == 2 * len(compared) > 0


def test_the_styles_that_plans_name_are_registered_and_have_known_cuts():
    names = {*hf.parallel_styles()} - {*styles.ALIASES}
    assert {"colwise", styles.DISPATCH} < names
    assert {name for name in names if not styles.cut_of(name, None)} == {"sequence_parallel"}


def test_transformers_marks_split_modules_as_we_do():
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    hf.mark_as_split(module := torch.nn.Identity())
    (mark,) = vars(module).keys() - vars(torch.nn.Identity()).keys()
    assert f"module.{mark} = True" in inspect.getsource(apply_tensor_parallelism)


def test_transformers_all_reduce_of_whole_gradients_is_found_and_removed():
    module, mesh = torch.nn.RMSNorm(2), object()
    hf.parallel_styles()["replicated_with_grad_allreduce"].install_forward(module, mesh)
    assert hf.remove_gradient_all_reduce(module) is mesh
    assert hf.remove_gradient_all_reduce(module) is None
    module(torch.ones(2)).sum().backward()  # a hook that was left would ask `mesh` for its group
