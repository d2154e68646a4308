"""`enable()` in one process: the switch, the loaders, and models that no trainer takes."""

import contextlib
import importlib
import inspect
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM, PreTrainedModel

import paraminit
from paraminit import is_lazy
from paraminit._compat.targets import PatchPoint
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import IMPORTED_BY_NAME, TABLE
from paraminit.ranks.peers import Peers
from paraminit.tape.tensor import cell, early_fills
from tests.integrations.trainers.common import TOKENS, be_script
from tests.oracle import assert_same
from tests.ranks import run_ranks

load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    paraminit.disable()


def lines(caplog):
    return [each.getMessage() for each in caplog.records if each.name.startswith("paraminit")]


def installed():
    found = {}
    for target in (each for each in TABLE if each.module in sys.modules and each.library != "late"):
        owner, _, name = target.name.rpartition(".")
        module = sys.modules[target.module]
        found[target] = inspect.getattr_static(getattr(module, owner, module), name)
        if target in IMPORTED_BY_NAME:
            found[target] = found[target].__code__
    return found


def test_disable_puts_back_every_attribute_and_blocks_may_nest():
    before, finders = installed(), list(sys.meta_path)
    with paraminit.enable():
        with paraminit.enable():
            pass
        assert all(value is not before[target] for target, value in installed().items())
    assert installed() == before and sys.meta_path == finders


@pytest.mark.parametrize("line_first", [True, False])
def test_the_line_and_a_block_may_end_in_either_order(line_first):
    before, steps = installed(), [paraminit.enable, lambda: paraminit.InitContext(lazy=True)]
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    for stack, step in zip((first, second), steps if line_first else steps[::-1], strict=True):
        stack.enter_context(step())
    first.close()
    second.close()
    assert installed() == before


def test_from_config_is_lazy_and_draws_what_it_would(llama):
    def build():
        torch.manual_seed(3)
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama)), torch.rand(3)

    plain, next_draw = build()
    with paraminit.enable():
        model, draw = build()
    assert is_lazy(model) and torch.equal(draw, next_draw)
    assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)  # after `disable` too
    assert_same(model, plain)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, folder: model.generate(TOKENS[:1], max_new_tokens=2),
        lambda model, folder: torch.inference_mode()(model.forward)(TOKENS),
        lambda model, folder: model.get_input_embeddings()(TOKENS),
        lambda model, folder: torch.nn.DataParallel(model),
        pytest.param(
            lambda model, folder: torch.compile(model, backend="eager")(TOKENS),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["generate", "inference", "a part", "DataParallel", "compile"],
)
def test_a_model_that_is_used_fills_itself_with_one_line(use, llama, tmp_path, caplog):
    plain = load(llama)
    paraminit.enable()
    model = load(llama)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    assert is_lazy(model)
    use(model, tmp_path)
    assert_same(model, plain)
    (line,) = lines(caplog)
    assert "LlamaForCausalLM" in line and __file__ in line
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    assert not torch.equal(model.lm_head.weight, plain.lm_head.weight)


def test_filled_weights_are_aligned_as_the_mapped_files_are(llama):
    """Some CPUs round a product with one row differently at each alignment."""
    plain = load(llama)
    paraminit.enable()
    model = load(llama)
    assert torch.equal(model(TOKENS[:1, :1]).logits, plain(TOKENS[:1, :1]).logits)
    ours, theirs = ([p.data_ptr() % 64 for p in each.parameters()] for each in (model, plain))
    assert ours == theirs


def test_a_first_use_may_come_from_several_threads(llama, caplog):
    expected = load(llama)(TOKENS).logits
    paraminit.enable()
    model, together = load(llama), threading.Barrier(4)

    def run(_):
        together.wait()
        return model(TOKENS).logits

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(logits, expected) for logits in pool.map(run, range(4)))
    assert len(lines(caplog)) == 1


def test_a_model_that_is_never_sharded_is_no_cause_for_a_warning(llama, monkeypatch, caplog):
    monkeypatch.setattr(early_fills, "LARGE", 1000)
    monkeypatch.setenv("WORLD_SIZE", "2")
    paraminit.enable()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        load(llama).requires_grad_(False)(TOKENS)
    assert len(lines(caplog)) == 1


def sharding_plain_models(watch, is_lazy):
    for _ in range(2):
        with paraminit.InitContext(lazy=True) if is_lazy else contextlib.nullcontext():
            model = torch.nn.Linear(4, 4)
        torch.nn.parallel.DistributedDataParallel(model)


def lines_about_plain_models():
    return [be_script(sharding_plain_models, True, is_lazy).lines for is_lazy in (False, True)]


def test_a_job_without_a_lazy_model_is_told_the_fix_once():
    (((line,), others),) = run_ranks(1, lines_about_plain_models)
    assert "InitContext(lazy=True)" in line
    assert [each.split()[0] for each in others] == ["Filled"] * 2


@pytest.mark.parametrize(
    ("limit", "level", "is_shown"),
    [(1 << 20, "INFO", True), (1, "INFO", False), (1, "DEBUG", True)],
)
def test_a_slow_fingerprint_is_logged_on_request(
    limit, level, is_shown, llama, caplog, monkeypatch
):
    monkeypatch.setattr(handover, "_QUICK_TO_SUM", limit)
    caplog.set_level(level, "paraminit.trainers")
    paraminit.enable()
    handover.fill_the_rest(model := load(llama))
    monkeypatch.setattr(Peers, "gather", lambda self, value: {0: value})  # with no process group
    handover.announce(model, [])
    assert (paraminit.fingerprint(model) in lines(caplog)[0]) == is_shown


def test_diffusers_models_are_lazy_and_schedulers_are_left_alone(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    plain = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    plain.save_pretrained(tmp_path)
    paraminit.enable()
    torch.manual_seed(0)
    kind = type(plain)
    for model in (kind.from_config(plain.config), kind.from_pretrained(tmp_path)):
        assert is_lazy(model)
        model.encode(torch.ones(1, 3, 8, 8))
        assert_same(model, plain)
    assert len(diffusers.DDPMScheduler.from_config({}).betas.numpy()) == 1000


def test_calls_that_choose_where_weights_go_are_left_alone(llama, caplog):
    paraminit.enable()
    with torch.device("meta"):
        assert (
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama)).device.type
            == "meta"
        )
    assert not is_lazy(load(llama, device_map="auto"))
    assert "device_map=" in lines(caplog)[0]


def test_a_bad_call_raises_the_librarys_own_error(llama):
    paraminit.enable()
    with pytest.raises(OSError, match="no file named") as raised:
        load(llama, variant="absent")
    assert raised.value.__context__ is None


def test_a_model_that_cannot_be_lazy_is_built_as_usual(llama, monkeypatch, caplog):
    def post_init(self, stock=PreTrainedModel.post_init):
        assert not is_lazy(self), "needs values"
        stock(self)

    def build():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama))

    monkeypatch.setattr(PreTrainedModel, "post_init", post_init)
    plain = build()
    paraminit.enable()
    assert_same(build(), plain)
    assert "needs values" in lines(caplog)[0]


def test_forcing_a_large_model_whole_warns_once_with_the_line(llama, monkeypatch):
    for module in (early_fills, cell):
        monkeypatch.setattr(module, "LARGE", 50_000)
    monkeypatch.setenv("WORLD_SIZE", "2")
    paraminit.enable()
    model = load(llama)
    with pytest.warns(UserWarning, match=rf"data_ptr\(\), at {__file__}:\d+") as caught:
        [parameter.data_ptr() for parameter in model.parameters()]
    assert [each.filename for each in caught] == [__file__]


def broadcast_by_hand(folder):
    paraminit.enable()
    torch.manual_seed(dist.get_rank())
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    return model(TOKENS).logits.detach()


def test_a_script_may_broadcast_the_model_itself(llama):
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama))
    for logits in run_ranks(2, broadcast_by_hand, llama):
        torch.testing.assert_close(logits, plain(TOKENS).logits)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Registers a patch for a library that has not been imported yet."""
    (tmp_path / "late").mkdir()
    (tmp_path / "late" / "__init__.py").write_text("__version__ = '9'")
    (tmp_path / "late" / "part.py").write_text("def function(number):\n    return number")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda *target: monkeypatch.setitem(
        TABLE, PatchPoint(*target), lambda stock, n: -stock(n)
    )
    for name in ("late", "late.part"):
        sys.modules.pop(name, None)


def test_a_library_is_patched_when_it_is_imported(library):
    library("late.part", "function")
    with paraminit.enable():
        assert "late" not in sys.modules
        kept = (part := importlib.import_module("late.part")).function
        assert kept(1) == -1
    assert part.function(1) == kept(1) == 1


def test_a_patch_for_a_later_release_is_not_required(library, llama):
    library("late.part", "gone", (), False, (10,))
    with paraminit.enable():
        importlib.import_module("late.part")
        assert is_lazy(load(llama))


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize(
    "target",
    [("late.gone", "function"), ("late.part", "gone"), ("late.part", "function", ("gone",))],
)
def test_a_target_that_has_moved_turns_all_patches_off(target, is_imported, library, llama):
    library(*target)
    if is_imported:
        importlib.import_module("late.part")
    before = installed()
    with pytest.warns(UserWarning, match="turned off.* late 9, .*gone"):
        paraminit.enable()
        earlier = load(llama)
        importlib.import_module("late.part")
    assert not is_lazy(earlier) and not is_lazy(load(llama))
    assert installed().items() >= before.items()


def test_modules_that_the_loading_call_imports_stay_plain(llama, tmp_path, monkeypatch):
    source = "from torch import nn\nnorm, function = nn.LayerNorm(4), nn.ReLU()\n"
    (tmp_path / "with_globals.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    class Importing(LlamaForCausalLM):
        def post_init(self):
            with torch.device("cpu"):  # transformers builds on the meta device
                importlib.import_module("with_globals")
            super().post_init()

    paraminit.enable()
    assert is_lazy(Importing.from_pretrained(llama))
    imported = sys.modules.pop("with_globals")
    exec(source, plain := {})
    for name in ("norm", "function"):
        module = getattr(imported, name)
        assert vars(module).keys() == vars(plain[name]).keys()
        assert all(type(each) is torch.nn.Parameter for each in module.parameters())
        compiled = torch.compile(module, fullgraph=True, backend="eager")
        assert torch.equal(compiled(torch.arange(4.0)), plain[name](torch.arange(4.0)))
