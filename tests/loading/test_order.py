"""`paraminit.load` loads where plain code would, and `weights=` says when it comes too late."""

import copy
import pickle
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import paraminit
from paraminit import InitContext, WeightsError, is_lazy, load, materialize
from paraminit.weights.files import FileTensor
from tests.loading.common import Net, loaded_plainly, state_of, trained
from tests.oracle import assert_same, cast, lazily, llama, module, plainly, t5

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*were not loaded"),
    pytest.mark.filterwarnings("error:.*paraminit.load"),
    pytest.mark.filterwarnings("error:.*keep_fp32"),
]


def adapting(**options):
    config = {"r": 2, "target_modules": ["q_proj"], **options}
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(**config))


def changing(change):
    def apply(model):
        with torch.no_grad():
            change(model)
        return model

    return apply


def attention(model, layer=0):
    return model.model.layers[layer].self_attn


def permute(model):
    weight = attention(model).q_proj.weight
    weight.data = weight.view(4, 2, 4, 32).transpose(1, 2).reshape(32, 32)


def add_gain(model):
    model.gain = nn.Parameter(model.lm_head.weight.std().reshape(1))


def store(model):
    paraminit.apply_layerwise_upcasting(model.requires_grad_(False), torch.bfloat16, torch.float32)


def redraw(part):
    if isinstance(part, nn.Linear):
        nn.init.xavier_uniform_(part.weight)
    elif hasattr(part, "weight"):
        nn.init.ones_(part.weight)


# Each step, and what the error names.
NEEDING_WEIGHTS = {
    "dora": (adapting(use_dora=True), "(?=.*lora_magnitude_vector).*q_proj.base_layer.weight"),
    "olora": (adapting(init_lora_weights="olora"), "q_proj.base_layer.weight"),
    "merge": (lambda m: adapting(init_lora_weights=False)(m).merge_and_unload(), "q_proj.weight"),
    "resize": (changing(lambda m: m.resize_token_embeddings(104)), "embed_tokens|lm_head"),
    "scale": (changing(lambda m: m.model.norm.weight.mul_(2)), r"norm.weight \(mul_.*test_order"),
    "new layer": (changing(lambda m: attention(m).o_proj.reset_parameters()), "o_proj.weight"),
    "one row": (changing(lambda m: m.lm_head.weight[5].copy_(m.lm_head.weight[4])), "embed_tokens"),
    "permute": (changing(permute), "q_proj.weight"),
    "copy a layer": (
        changing(lambda m: attention(m, 1).load_state_dict(attention(m).state_dict())),
        "layers.1.self_attn.q_proj",
    ),
    "teacher": (
        changing(lambda m: setattr(m, "teacher", copy.deepcopy(attention(m)))),
        "teacher.q_proj.weight was computed from the initial model.layers.0",
    ),
    "statistic": (changing(add_gain), "gain was computed from .*embed_tokens.weight"),
    "a row of zeros": (changing(lambda m: m.lm_head.weight[5].zero_()), "embed_tokens"),
    "scale, then store": (
        changing(lambda m: (attention(m).q_proj.weight.mul_(2), store(m))),
        "q_proj.weight",
    ),
}
HARMLESS = {
    "lora": adapting(modules_to_save=["norm"]),
    "casts": lambda model: model.half().float().requires_grad_(False),
    "deep copy": copy.deepcopy,
    "initialisation": lambda model: model.apply(redraw),
    "storage": changing(store),
    "new head": changing(lambda m: setattr(m, "score", nn.Linear(32, 2))),
    "a look": changing(lambda m: m.lm_head.weight.sum().item()),
    "early fill": changing(lambda m: m.model.norm.weight.data_ptr()),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    trained(llama).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def built(step, inside, before=lambda model: None):
    def start():
        before(model := llama())
        return model

    return lazily(lambda: step(start())) if inside else step(lazily(start))


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("step", NEEDING_WEIGHTS)
def test_steps_after_load_start_from_the_checkpoint_and_before_it_are_named(step, inside, folder):
    step, names = NEEDING_WEIGHTS[step]
    state = state_of(trained(llama))
    plain = step(loaded_plainly(llama, state))
    generator = torch.get_rng_state()
    model = built(step, inside, lambda model: load(model, folder, strict=True))
    assert torch.equal(torch.get_rng_state(), generator)
    materialize(model)
    assert_same(model, plain)
    with pytest.raises(WeightsError, match=f"too late.*({names}).*paraminit.load"):
        load(built(step, inside), folder, on_mismatch="overlap")


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("step", HARMLESS)
def test_steps_that_do_not_need_the_weights_may_come_first(step, inside, folder):
    assert materialize(built(HARMLESS[step], inside), weights=folder).loaded


def test_weights_that_come_too_late_change_nothing_unless_strict_is_false(folder):
    step = NEEDING_WEIGHTS["scale"][0]
    with pytest.raises(WeightsError, match="too late"):
        load(model := built(step, True), folder)
    assert not materialize(model).loaded
    assert_same(model, step(plainly(llama)))
    with pytest.warns(UserWarning, match="too late"):
        materialize(model := built(step, True), weights=folder, strict=False)
    assert_same(model, trained(llama))


@pytest.mark.parametrize("step", ["dora", "olora", "resize"])
def test_a_checkpoint_of_the_changed_model_resumes_it(step):
    step = NEEDING_WEIGHTS[step][0]
    saved = trained(lambda: step(llama()))
    materialize(model := built(step, True), weights=saved.state_dict(), strict=True)
    assert_same(model, saved)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_made_from_other_pretrained_weights_is_refused_unless_loaded_too(
    options, folder
):
    def build():
        return adapting(**options)(transformers.LlamaForCausalLM.from_pretrained(folder))

    with pytest.raises(WeightsError, match=r"too late.*lora_.* was computed from"):
        materialize(lazily(build), weights=state_of(trained(llama, seed=1)))
    materialize(model := lazily(build), weights=(saved := trained(build)).state_dict())
    assert_same(model, saved)


@pytest.mark.parametrize("step", ["scale", "new layer", "one row", "copy a layer", "merge"])
def test_an_edit_after_from_pretrained_is_named(step, folder):
    step, names = NEEDING_WEIGHTS[step]
    model = lazily(lambda: step(transformers.AutoModelForCausalLM.from_pretrained(folder)))
    with pytest.raises(WeightsError, match=f"too late.*({names})"):
        materialize(model, weights=state_of(trained(llama, seed=1)))


@pytest.mark.parametrize("step", ["lora", "casts", "new head"])
def test_other_weights_may_replace_those_of_from_pretrained(step, folder):
    model = lazily(lambda: HARMLESS[step](transformers.LlamaForCausalLM.from_pretrained(folder)))
    materialize(model, weights=state_of(other := trained(llama, seed=1)))
    assert torch.equal(model.lm_head.weight, other.lm_head.weight)


@pytest.mark.parametrize("method", ["pissa", "pissa_niter_2", "olora"])
def test_a_weight_that_was_split_outside_a_block_is_loaded_only_with_its_adapter(method, folder):
    def build():
        return adapting(init_lora_weights=method)(llama())

    model, saved = plainly(build), trained(build)
    for weights in (folder, [folder, peft.get_peft_model_state_dict(saved)]):
        with pytest.raises(WeightsError, match=f"too late.*base_layer.weight, by {method}"):
            load(model, weights)
    assert_same(model, plainly(build))
    load(model, saved.state_dict())
    assert_same(model, saved)


@pytest.mark.filterwarnings("ignore:PiSSA")
@pytest.mark.parametrize("make", [lazily, plainly])
def test_a_split_adapter_loads_on_its_residual_and_not_on_the_original(make, folder, tmp_path):
    adapt = adapting(init_lora_weights="pissa")
    saved = adapt(transformers.LlamaForCausalLM.from_pretrained(folder))
    saved.save_pretrained(adapter := tmp_path / "adapter")
    residual = copy.deepcopy(saved).unload().state_dict()
    for original in (folder, state_of(trained(llama).bfloat16())):
        with pytest.raises(WeightsError, match=r"too late.*by pissa"):
            load(make(lambda: adapt(llama())), [original, adapter])
    for base in (residual, saved.state_dict()):
        materialize(model := make(lambda: adapt(llama())), weights=[base, adapter])
        torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_run_that_drew_its_head_anew_may_be_resumed(folder):
    def start(change):
        model = transformers.LlamaForSequenceClassification.from_pretrained(folder)
        change(model.score.weight.data)
        return model

    state = state_of(trained(lambda: start(torch.Tensor.normal_)))
    materialize(model := lazily(lambda: start(torch.Tensor.normal_)), weights=state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(WeightsError, match=r"too late.*score"):
        load(lazily(lambda: start(torch.Tensor.neg_)), state)


@pytest.mark.parametrize("make", [lazily, plainly])
def test_trainable_tokens_unmerge_to_the_loaded_rows(make, folder):
    def build():
        return adapting(trainable_token_indices=[7, 3])(llama())

    materialize(
        model := make(build),
        weights=[
            folder,
            peft.get_peft_model_state_dict(trained(build), save_embedding_layers=False),
        ],
    )
    loaded = (weight := model.get_input_embeddings().token_adapter.base_layer.weight).clone()
    model.merge_adapter()
    assert not torch.equal(weight, loaded)
    model.unmerge_adapter()
    assert torch.equal(weight, loaded)


def test_a_write_to_another_part_of_a_state_dicts_buffer_does_no_harm():
    layer, flat = lazily(lambda: nn.Linear(3, 3, bias=False)), torch.ones(10)
    load(layer, {"weight": flat[:9].view(3, 3)})
    flat[9] = 0
    materialize(layer)
    assert layer.weight.all()


def test_an_edit_of_loaded_values_is_no_initialisation():
    load(layer := lazily(lambda: nn.Linear(3, 3)), state := nn.Linear(3, 3).state_dict())
    layer.weight.data.mul_(2)
    with pytest.raises(WeightsError, match=r"too late.*weight \(mul_"):
        load(layer, state)


def test_what_is_done_to_a_layer_before_its_container_is_built_is_part_of_building():
    def build():
        nn.init.zeros_((layer := nn.Linear(3, 3)).bias)
        return nn.Sequential(nn.Sequential(layer), nn.Linear(3, 3))

    materialize(model := lazily(build), weights=state_of(trained(build)), strict=True)
    assert_same(model, trained(build))


def test_a_failed_load_leaves_no_trace_on_a_real_model():
    model, state = Net(), state_of(trained())
    before = [set(vars(part)) for part in model.modules()]
    with pytest.raises(UserWarning), warnings.catch_warnings():
        warnings.simplefilter("error")
        load(model, {"head.bias": state["head.bias"]}, strict=False)
    assert [set(vars(part)) for part in model.modules()] == before
    assert not torch.equal(model.head.bias, state["head.bias"])


def test_load_reads_no_tensor_and_loads_add_up(tmp_path, monkeypatch):
    first = state_of(trained(), without="embed") | {"junk": torch.ones(1)}
    second = state_of(trained(seed=5), without=("embed", "decoder", "blocks"))
    save_file(first, tmp_path / "model.safetensors")
    shapes, read = [], FileTensor.read
    with monkeypatch.context() as patch, InitContext(lazy=True, dtype=torch.bfloat16):
        patch.setattr(
            FileTensor,
            "read",
            lambda source, *args: shapes.append(source.shape) or read(source, *args),
        )
        patch.chdir(tmp_path)
        model = Net()
        assert load(model, "model.safetensors").unused == ("junk",)
        report = load(model, second)
    assert set(shapes) <= {()}  # a constructor's torch.tensor(0) is not lazy
    assert is_lazy(model.head) and report.loaded == ("head.weight", "head.bias")
    assert "embed.weight" in report.initialized and not report.notes
    report = materialize(model)
    assert_same(model, cast(loaded_plainly(Net, first, second), torch.bfloat16))
    assert report.initialized == ("table",) and report.unused == ("junk",)
    assert report["embed.weight"].source == "model.safetensors: decoder.weight"
    assert not materialize(model).loaded


def test_load_works_in_an_eager_block_and_on_real_tensors(tmp_path):
    save_file(state_of(trained()), path := tmp_path / "model.safetensors")
    inside, outside = Net(), Net()
    with InitContext():
        load(model := Net(), load_file(path), strict=True)
        load(inside, path, strict=True)
    load(outside, path, strict=True)
    for each in (model, inside, outside):
        assert_same(each, trained())
    assert b"notes" not in pickle.dumps(model) + pickle.dumps(outside) + pickle.dumps(inside)


@pytest.mark.parametrize("change", [lambda t: t[2, 2].zero_(), lambda t: t.data.add_(1)])
def test_a_state_dict_that_changes_before_it_is_read_is_refused(change):
    load(model := lazily(Net), state := state_of(trained()))
    change(state["head.weight"])
    with pytest.raises(WeightsError, match=r"changed after paraminit\.load"):
        materialize(model)


@pytest.mark.parametrize("place", [7, 4500, 8000])
def test_one_value_that_changes_through_numpy_before_it_is_read_is_refused(place):
    layer, weight = lazily(lambda: nn.Linear(90, 100, bias=False)), torch.ones(9001)[1:]
    load(layer, {"weight": weight.view(100, 90)})
    weight.numpy()[place] = 0
    with pytest.raises(WeightsError, match=r"changed after paraminit\.load"):
        materialize(layer)
    weight.numpy()[place] = 1
    materialize(layer)
    assert layer.weight.all()


@module
def tied(self):
    self.first, self.second = nn.Linear(40, 40), nn.Linear(40, 40)
    self.second.weight = self.first.weight


@pytest.mark.parametrize("row", [0, 7], ids=["in the sample", "elsewhere"])
@pytest.mark.parametrize("make", [lazily, plainly])
def test_two_different_tensors_for_one_tied_weight_are_refused(make, row):
    state = state_of(trained(tied))
    state["second.weight"][row, 3] += 1
    with pytest.raises(WeightsError, match=r"first.weight and second.weight.*untied.*rename="):
        materialize(model := make(tied), weights=state)
    materialize(model, weights=state, rename={"second.weight": None}, strict=True)
    assert_same(model, trained(tied))


def test_a_cast_that_rounds_what_must_stay_in_float32_gives_the_selector(tmp_path):
    lazily(t5, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match=r"4 parameter.*DenseReluDense.wo") as caught:
        lazily(t5, dtype=torch.float16)
    assert caught[0].filename.endswith("oracle.py")
    selector = eval(str(caught[0].message).partition("keep_fp32=")[2].rstrip("."))
    trained(t5).save_pretrained(tmp_path)
    materialize(model := lazily(t5, dtype=torch.float16, keep_fp32=selector), weights=tmp_path)
    cls = transformers.T5ForConditionalGeneration
    assert_same(model, cls.from_pretrained(tmp_path, dtype=torch.float16))
