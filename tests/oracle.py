"""Compare with plain PyTorch. This shares no code with `paraminit.verify`."""

import torch
import transformers
from torch import nn

from paraminit import InitContext, is_lazy, materialize

SEED = 7


def module(init):
    """Turn `def f(self): ...` into a module class with that constructor."""

    def __init__(self):
        nn.Module.__init__(self)
        init(self)

    return type(init.__name__, (nn.Module,), {"__init__": __init__})


def plainly(build):
    torch.manual_seed(SEED)
    return build()


def lazily(build, **options):
    torch.manual_seed(SEED)
    with InitContext(lazy=True, **options):
        return build()


def tensors_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same(model, plain):
    assert not is_lazy(model)
    actual, expected = tensors_of(model), tensors_of(plain)
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert actual[name].requires_grad == tensor.requires_grad, name
        assert torch.equal(whole(actual[name]).cpu(), tensor), name
    assert ties(actual) == ties(expected)


def ties(tensors):
    first = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def assert_exact(build):
    """Lazy and not: values, ties and the generator. Returns the lazy build and its report."""
    plain = plainly(build)
    state = torch.get_rng_state()
    assert_same(plainly(InitContext()(build)), plain)
    assert torch.equal(torch.get_rng_state(), state)
    model = lazily(build)
    assert torch.equal(torch.get_rng_state(), state)
    report = materialize(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(model, plain)
    return model, report


def cast(model, dtype):
    """Parameters only, as the context does."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return model


def llama(**options):
    sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2}
    defaults = {"num_attention_heads": 4, "tie_word_embeddings": True, "pad_token_id": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | defaults | options))


def gpt2():
    config = transformers.GPT2Config(vocab_size=101, n_embd=32, n_layer=2, n_head=4, n_positions=18)
    return transformers.GPT2LMHeadModel(config)


ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=101, **ENCODER))


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, **ENCODER)
    return transformers.ViTForImageClassification(config)


def t5():
    sizes = {"vocab_size": 101, "d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=4, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


MODELS = [llama, gpt2, bert, vit, t5]
