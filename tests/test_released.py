"""What a release wrote still opens, and means the same. tests/released/write.py made the files.

Bits are compared only where they are stored or counted. Computed values get a tolerance, since
they depend on the kind of CPU.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import paraminit
from paraminit import _released
from tests.launch.running import losses, train
from tests.released import cases

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests" / "released"
FOLDERS = RELEASED / "2" / "folders"
each_kind = pytest.mark.parametrize("kind", cases.KINDS)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def unpickle(path):
    return torch.load(path, weights_only=False)


def read_tensors(path):
    return torch.load(path, weights_only=True)


def assert_is_the_released_model(files, model, kind):
    state = read_tensors(files / f"{kind}.state.pt")
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert paraminit.fingerprint(model) == read_json(files / "fingerprints.json")[kind]
    assert cases.describe(model) == read_json(files / "models.json")[kind]
    expected = read_tensors(files / "steps.pt")[kind]
    torch.testing.assert_close(cases.step(model), expected, rtol=1e-4, atol=1e-4)


def keys_and_types(data, path=()):
    if not isinstance(data, dict):
        return {(path, type(data))}
    return {item for key, value in data.items() for item in keys_and_types(value, (*path, key))}


@pytest.fixture(scope="module", params=["1", "2"])
def files(request):
    return RELEASED / request.param


@pytest.fixture(scope="module")
def results(files):
    return unpickle(files / "results.pt")


@pytest.mark.parametrize("syntax", ["json", "toml", "yaml"])
def test_a_recipe_means_the_same(syntax, files):
    config = paraminit.Config.load(files / f"recipe.{syntax}")
    assert config.to_dict() == cases.RECIPE
    assert config.norms.low_precision and config.norms.fast
    assert config.storage.dtype is torch.float8_e4m3fn
    assert config.checkpointing.mode == "selective"
    assert config.sharding.param_dtype is torch.bfloat16
    assert config.materialize.weights == ("org/base",)


@each_kind
def test_a_state_dict_loads_into_a_new_model(kind, files):
    model = cases.build(kind, seed=1)
    model.load_state_dict(read_tensors(files / f"{kind}.state.pt"))
    assert_is_the_released_model(files, model, kind)


def test_a_state_dict_serves_as_weights(files):
    model = cases.build_lazily()
    paraminit.materialize(model, weights=files / "managed.state.pt", strict=True)
    assert_is_the_released_model(files, model, "managed")


@each_kind
def test_a_pickled_model_trains_as_it_did(kind, files):
    assert_is_the_released_model(files, unpickle(files / f"{kind}.model.pt"), kind)


@each_kind
def test_a_pickled_model_can_be_pickled_again(kind, tmp_path, files):
    torch.save(unpickle(files / f"{kind}.model.pt"), tmp_path / "again.pt")
    assert_is_the_released_model(files, torch.load(tmp_path / "again.pt", weights_only=False), kind)


def test_a_model_that_was_pickled_while_lazy_has_its_values(files):
    model = unpickle(files / "lazy.model.pt")
    assert not paraminit.is_lazy(model)
    assert_is_the_released_model(files, model, "managed")


def test_a_pickled_model_keeps_its_parameter_filters(files):
    model = unpickle(files / "combined.model.pt")
    assert [name for name, _ in model.named_parameters(pattern="linear.bias")] == [
        f"layers.{number}.linear.bias" for number in range(3)
    ]
    managed = unpickle(files / "managed.model.pt")
    assert len(list(managed.managed_parameters())) == len(list(managed.parameters())) == 15


def test_the_changes_to_a_pickled_model_can_be_removed(files):
    model = unpickle(files / "combined.model.pt")
    paraminit.HookRegistry(model).remove("layerwise_upcasting", recurse=True)
    paraminit.HookRegistry(model).remove("scale", recurse=True)
    paraminit.apply_block_checkpointing(model, "none")
    paraminit.unpatch(model)

    plain = cases.Net()
    plain.load_state_dict(read_tensors(files / "combined.state.pt"))
    assert model.head.weight is model.embed.weight
    assert cases.describe(model)["runs of each block"] == [1, 1, 1]
    torch.testing.assert_close(model(cases.tokens()), plain(cases.tokens()))


def test_a_pickled_fast_norm_still_runs_on_its_kernel(files):
    fast = unpickle(files / "fast-norms.model.pt").layers[2].norms[0]
    plain = cases.HandRMSNorm()
    plain.load_state_dict(fast.state_dict())
    batch = torch.randn(2**16, cases.WIDTH, requires_grad=True)  # small inputs skip the kernel
    torch.testing.assert_close(fast(batch), plain(batch))
    assert fast(batch).grad_fn.name() != plain(batch).grad_fn.name()


def test_the_fingerprint_of_given_values_is_the_same(files):
    assert (
        paraminit.fingerprint(cases.counted()) == read_json(files / "fingerprints.json")["counted"]
    )


def test_a_pickled_config_equals_its_file(results, files):
    config = results["config"]
    assert config == paraminit.Config.load(files / "recipe.yaml")
    assert config.to_dict() == cases.RECIPE
    assert config.replace(storage=None).storage is None


def test_pickled_reports_equal_those_of_today(results):
    assert results["policy"] == cases.checkpoint(cases.Net())
    assert results["norms"] == paraminit.apply_fast_norms(cases.Net())
    assert results["upcasting"] == cases.store_in_fp8(cases.Net())
    assert results["verification"].ok
    assert results["verification"].tensors == paraminit.verify(cases.Net).tensors


@pytest.mark.parametrize("name", ["report", "plan"])
def test_a_pickled_result_gives_its_json(name, results, files):
    old, now = read_json(files / f"{name}.json"), json.loads(json.dumps(results[name].to_dict()))
    assert {key: now[key] for key in old} == old


def test_a_pickled_plan_can_still_be_plotted(results, tmp_path):
    pytest.importorskip("matplotlib")
    results["plan"].plot(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_pickled_errors_keep_their_classes(results):
    names = ["ConfigError", "NotMaterializedError", "RankMismatchError", "WeightsError"]
    assert [type(error) for error in results["errors"]] == [getattr(paraminit, n) for n in names]


@pytest.mark.filterwarnings("ignore:.*were not loaded")
@pytest.mark.parametrize(
    ("name", "make"), [("report", cases.materialize_report), ("plan", cases.plan)]
)
def test_todays_json_has_every_released_key(name, make, files):
    old, now = read_json(files / f"{name}.json"), json.loads(json.dumps(make().to_dict()))
    assert keys_and_types(old) - keys_and_types(now) == set()
    assert now["format"] == old["format"]


@pytest.mark.parametrize("ranks", [2, 1])
def test_training_resumes_from_a_released_save(ranks, tmp_path):
    folder = shutil.copytree(RELEASED / "1" / "train", tmp_path / "train")
    flags = ["--model", folder / "config.json", "--text", folder / "text.txt", *cases.TRAINING]
    output = train(ranks, *flags, "--checkpoints", folder / "saves")
    released = read_json(folder / "losses.json")
    assert losses(output) == pytest.approx({3: released["3"], 4: released["4"]}, abs=1e-4)


@pytest.mark.parametrize("name", ["whole", "sharded", "converted", "merged"])
def test_a_saved_or_converted_folder_loads_and_can_be_saved_over(name, tmp_path):
    folder = shutil.copytree(FOLDERS / name, tmp_path / name)
    state = read_tensors(FOLDERS / "states.pt")[name]
    with paraminit.InitContext(lazy=True):
        pretrained = transformers.AutoModelForCausalLM.from_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_config(pretrained.config)
    paraminit.load(loaded, folder, strict=True)
    paraminit.save(loaded, folder)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    for model in (pretrained, loaded, type(loaded).from_pretrained(folder)):
        paraminit.materialize(model)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_saved_adapter_loads():
    with paraminit.InitContext():
        base = transformers.AutoModelForCausalLM.from_pretrained(FOLDERS / "whole")
        model = peft.PeftModel.from_pretrained(base, FOLDERS / "adapter")
    state = read_tensors(FOLDERS / "states.pt")["adapter"]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_saved_module_with_stored_weights_loads():
    paraminit.load(model := cases.build("fp8", seed=1), FOLDERS / "plain", strict=True)
    assert_is_the_released_model(RELEASED / "2", model, "fp8")


def run_in_a_new_process(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_an_old_path_resolves_in_a_process_that_has_not_imported_paraminit():
    code = r"""
import pickle, torch
print(pickle.loads(b"cparaminit.recipe.planning.result\nPlan\n.").__name__)
print(torch.load("tests/released/1/results.pt", weights_only=False)["plan"].world_size)
"""
    assert run_in_a_new_process(code) == ["Plan", "2"]


def test_old_paths_import_nothing_until_they_are_used():
    code = "import inspect, sys, paraminit; inspect.stack(); print(*sys.modules)"
    loaded = run_in_a_new_process(code)  # inspect looks into every module
    assert "paraminit.init.patch" in loaded and "torch" not in loaded


def test_no_old_path_hides_a_module_of_today():
    package = Path(paraminit.__file__).parent
    paths = [package / old.replace(".", "/") for old in (*_released._PARENTS, *_released._MOVED)]
    files = [file for path in paths for file in (path / "__init__.py", path.with_suffix(".py"))]
    assert [file for file in files if file.exists()] == []
