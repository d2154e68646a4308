"""Scripts that were written for `zero.Init`, on two GPUs, with and without the line."""

import copy
import ctypes
import datetime
import io
import tempfile

import pytest
import safetensors.torch
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model, prepare_model_for_kbit_training
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import paraminit
from paraminit._compat import zero
from paraminit.integrations.trainers.zero3 import early_forward
from tests.gpu import own_gpu, run_on_gpus
from tests.integrations.trainers.common import TOKENS, Watch, be_script, rank
from tests.integrations.trainers.scripts import causal_lm, deepspeed
from tests.zero import start_engine, zero_config

CONFIG = zero_config(3, "bf16", stage3_param_persistence_threshold=0)
Gathered = deepspeed.zero.GatheredParameters


def prepared_for_kbit(model, seen):
    config = LoraConfig(r=4, modules_to_save=["lm_head"])
    return get_peft_model(prepare_model_for_kbit_training(model), config)


def cast_and_back(model, seen):
    return model.to(torch.float16).to(torch.bfloat16)


def counted(model, seen):
    seen += [(p.ds_numel, p.ds_shape) for p in model.parameters()]
    if rank() == 1:  # which must not change the order in which the ranks gather
        head = model.lm_head.weight
        seen += [head.ds_tensor.float().sum().item(), head.ds_status.name]
        seen += [name for name in zero.PARTITION_ATTRIBUTES if not hasattr(head, name)]
    return model


def gathered(model, seen):
    torch.manual_seed(rank())
    with Gathered(model.lm_head.parameters(), modifier_rank=1):
        model.lm_head.weight.data.normal_(0, 0.02)
    with Gathered(model.model.norm.weight):  # with no modifier, a write is lost
        seen.append(model.model.norm.weight.data.mul_(2).sum().item())
    return model


def run_while_gathered(model, seen):
    with Gathered(model.parameters()):
        seen.append(model(TOKENS[:1].to(own_gpu())).logits.sum().item())
        seen.append(model.model.rotary_emb.inv_freq.device)
    return model


def resized(model, seen):
    model.resize_token_embeddings(140, mean_resizing=False)
    return model


def with_dora(model, seen):
    return get_peft_model(model, LoraConfig(r=4, use_dora=True))


def with_pissa(model, seen):
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights="pissa_niter_2"))


def pickled(model, seen):
    torch.save(model.state_dict(), io.BytesIO())
    return prepared_for_kbit(model, seen)


def with_a_new_layer(model, seen):
    torch.manual_seed(rank())
    model.lm_head = nn.Linear(64, 131, dtype=torch.bfloat16)
    model.register_buffer("own", torch.tensor(float(rank()), device=own_gpu()))
    return model


def written_without_gathering(model, seen):
    """All of these writes are lost, and draw no random numbers."""
    mlp, norm = model.model.layers[0].mlp, model.model.norm
    nn.init.normal_(model.lm_head.weight, std=0.02)
    nn.init.trunc_normal_(mlp.up_proj.weight, std=0.02)
    mlp.down_proj.reset_parameters()
    rows = model.model.embed_tokens.weight.data
    rows[-2:] = rows[:-2].mean(0) + torch.randn_like(rows[-2:])
    mlp.gate_proj.weight.data.copy_(mlp.up_proj.weight.data)
    norm.weight.data = torch.zeros(3, dtype=torch.bfloat16)
    with Gathered(mlp.up_proj.weight):
        mlp.up_proj.weight.data.zero_()
    mlp.gate_proj.weight.data.copy_(mlp.up_proj.weight.data)
    seen += [torch.rand(1).item(), torch.rand(1, device=own_gpu()).item()]
    return model


def written_on_the_gpu(model, seen):
    return written_without_gathering(model.to(own_gpu()), seen)


def pickled_and_written(model, seen):
    torch.save(model.state_dict(), io.BytesIO())
    model.model.norm.weight.untyped_storage()
    model.model.norm.weight.data.mul_(0.5)
    model.lm_head.weight.data.mul_(0.5)
    return model


def going_by_the_device(model, seen):
    head = model.lm_head.weight
    seen += [model.device, head.is_cuda, torch.zeros_like(head).device, head.float().device]
    seen += [head.new_zeros(3).normal_().tolist(), model.model.rotary_emb.inv_freq.device]
    rows, tokens = torch.ones(2, 64, device=head.device), TOKENS[:1].to(model.device)
    with Gathered(head, modifier_rank=0):
        head.data[-2:] += rows
    adapted = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False))
    seen.append({each.device for each in adapted.parameters()})
    with Gathered(list(adapted.parameters()), modifier_rank=0):
        seen.append(adapted(tokens).logits.sum().item())
        return adapted.merge_and_unload().requires_grad_()


def with_a_prompt(model, seen):
    options = {"num_virtual_tokens": 2, "prompt_tuning_init": "SAMPLE_VOCAB"}
    adapted = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", **options))
    seen.append(adapted.prompt_encoder.default.embedding.weight.tolist())
    return model.requires_grad_()


def going_by_shapes(model, seen):
    head, norm = model.lm_head.weight, model.model.norm.weight
    seen += [head.shape, head.size(), head.size(-1), head.data.shape[0], len(head), head.nbytes]
    seen += [head.dim(), head.nelement(), torch.numel(head), model.num_parameters()]
    head.data.copy_(torch.randn(head.shape))
    seen.append((head.view(head.numel()) + torch.ones(head.shape, device=head.device)).device)
    norm.data = torch.zeros(norm.shape, dtype=norm.dtype, device=norm.device)
    for parameter in model.parameters():
        parameter.requires_grad = parameter.ndim == 1
        if parameter.numel():
            parameter.abs().max().item()
    if model.get_input_embeddings().weight.shape[0] < 131:
        model.resize_token_embeddings(131, pad_to_multiple_of=8, mean_resizing=False)
    return model


def saved_early(model, seen):
    before = torch.cuda.memory_allocated()
    torch.save(model.model.layers[0].half().state_dict(), io.BytesIO())
    seen += [(each.device, each.shape) for each in model.parameters()]
    seen.append(model.model.embed_tokens.weight.untyped_storage().nbytes())
    safetensors.torch.save(model.state_dict())
    seen += [(each.device, each.shape) for each in model.parameters()]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    seen.append(torch.cuda.memory_allocated() <= before)
    return model.bfloat16()


def reloaded(model, seen):
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    model.lm_head.weight.data.mul_(2)
    seen += [each.shape for each in model.parameters()]
    return model


def after_the_line_is_off(model, seen):
    paraminit.disable()
    model.lm_head.weight.data.mul_(2)
    seen += [each.shape for each in model.parameters()]
    return model


def counted_gathered_and_resized(model, seen):
    return resized(gathered(counted(model, seen), seen), seen)


def train(folder, script):
    alive, seen, watch = HfDeepSpeedConfig(CONFIG), [], Watch()
    torch.manual_seed(0)
    model = script(causal_lm(folder, torch.bfloat16), seen)
    engine, tokens = start_engine(model, CONFIG), TOKENS[2 * rank() :][:2].to(own_gpu())
    for _ in range(2):
        engine.backward(loss := engine(tokens, labels=tokens).loss)
        engine.step()
        seen.append(loss.item())
    watch.done(model)
    del alive
    return seen, watch.weights | {name: each.cpu() for name, each in model.named_buffers()}


def as_under_zero_init(folder, scripts):
    for script in scripts:
        plain_seen, plain = train(folder, script)
        with paraminit.enable():
            seen, ours = train(folder, script)
        assert seen == plain_seen, f"{script.__name__}: {seen}, but plainly {plain_seen}"
        torch.testing.assert_close(
            ours, plain, rtol=0, atol=0, msg=f"{script.__name__}: {{}}".format
        )


@pytest.mark.parametrize(
    "scripts",
    [
        [
            prepared_for_kbit,
            counted_gathered_and_resized,
            written_without_gathering,
            going_by_the_device,
            going_by_shapes,
            saved_early,
            reloaded,
        ],
        pytest.param(
            [
                counted,
                gathered,
                run_while_gathered,
                cast_and_back,
                with_a_prompt,
                with_dora,
                with_pissa,
                pickled,
                with_a_new_layer,
                written_on_the_gpu,
                pickled_and_written,
                after_the_line_is_off,
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["quick", "more"],
)
def test_a_script_trains_as_it_does_under_zero_init(scripts, llama):
    run_on_gpus(2, as_under_zero_init, llama, scripts, backend="nccl")


def run_first(model):
    model(TOKENS[:1])
    return model


def resized_and_run(model):
    model.resize_token_embeddings(120)
    model(TOKENS[:1] % 120)
    return model


def merged(model, **options):
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options))
    return adapted.merge_and_unload().requires_grad_()


def merged_with_dora(model):
    return merged(model, use_dora=True)


def written_whole(model):
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight.data[:, :64])
    return model


def redrawn_and_run(model):
    torch.manual_seed(2)
    for layer in model.model.layers:
        nn.init.normal_(layer.mlp.up_proj.weight, std=0.02)
    model(TOKENS[:1])
    nn.init.normal_(model.lm_head.weight, std=0.02)
    return model


def with_matrix_initializers(model):
    torch.manual_seed(2)
    nn.init.xavier_uniform_(model.lm_head.weight)
    nn.init.eye_(model.model.layers[0].mlp.up_proj.weight.data)
    return model


def written_by_its_shape(model):
    rows, columns = model.lm_head.weight.shape
    model.lm_head.weight.data.copy_(torch.eye(rows, columns))
    return model


def written_by_a_kept_shape(model):
    shape = model.lm_head.weight.shape
    assert isinstance(shape, torch.Size) and copy.deepcopy(shape) == shape
    columns, rows = shape[1], shape[0]
    model.lm_head.weight.data.copy_(torch.eye(rows, columns))
    return model


def exported_and_written(model):
    saved = safetensors.torch.load(safetensors.torch.save(model.model.layers[0].state_dict()))
    up = model.model.layers[0].mlp.up_proj.weight
    assert up.data_ptr() == up.data_ptr() != 0
    assert torch.equal(torch.from_dlpack(up.detach()), saved["mlp.up_proj.weight"])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if rank() == 0:  # the only one that writes
            whole = safetensors.torch.load_file(f"{folder}/model.safetensors")
            assert all(torch.equal(whole[f"model.layers.0.{key}"], saved[key]) for key in saved)
    nn.init.eye_(up)
    return model


def written_by_its_width(model):
    model.model.norm.weight.data.fill_(model.lm_head.weight.size(1))
    return model


def pickled_and_merged(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    model = merged(model)
    model.model.norm.weight.data.copy_(saved["lm_head.weight"][0])
    return model


def filled_early_and_merged(model):
    for parameter in model.parameters():
        parameter.share_memory_()
    return merged(model)


def changed_run_and_changed(model):
    for _ in range(2):
        with Gathered(model.lm_head.weight, modifier_rank=0):
            model.lm_head.weight.data.mul_(0.5)
        model.generate(TOKENS[:1], max_new_tokens=2, synced_gpus=False)
    return model


def mentioned_in_a_map(model):
    from datasets import Dataset

    was_lazy = paraminit.is_lazy(model)
    Dataset.from_dict({"a": [1]}).map(lambda row: {"b": model.config.eos_token_id})
    assert all(paraminit.is_lazy(each) == was_lazy for each in model.parameters())
    return model


WRITES_PAST_TORCH = [
    lambda weight: torch.from_dlpack(weight.__dlpack__()).add_(1),
    lambda weight: ctypes.memset(weight.data_ptr(), 0, 8),
    lambda weight: weight.detach().T.numpy().fill(0),
]


def needing_whole_tensors(folder, scripts):
    for script in scripts:
        unset_hf_deepspeed_config()
        expected = paraminit.fingerprint(script(causal_lm(folder, torch.bfloat16)))
        alive = HfDeepSpeedConfig(CONFIG)
        with paraminit.enable():
            engine = start_engine(script(causal_lm(folder, torch.bfloat16)), CONFIG)
        assert paraminit.fingerprint(engine) == expected, script.__name__
        assert engine(TOKENS[:1].to(own_gpu()) % 120).logits.isfinite().all()
    with paraminit.enable():
        head = causal_lm(folder, torch.bfloat16).lm_head.weight
        with pytest.raises(IndexError, match="ds_shape"):  # as plainly, and never (0, 64)
            head.size(0), head.size(1)
        doubled = torch.from_numpy(head.detach().float().cpu().numpy() * 2)
        with pytest.raises(RuntimeError, match="either fails or is lost"):
            head.data.copy_(doubled)
        model = causal_lm(folder, torch.bfloat16)
        if rank() == 1:
            model.lm_head.weight.data.view(torch.int16).zero_()
        with pytest.raises(RuntimeError, match=r"lm_head.weight was filled for view"):
            start_engine(model, CONFIG)
        alive = HfDeepSpeedConfig(zero_config(3))
        for write in WRITES_PAST_TORCH:
            model = causal_lm(folder, torch.float32)
            model.lm_head.requires_grad_(False)
            kept = write(model.lm_head.weight) if rank() == 1 else None  # noqa: F841
            with pytest.raises(RuntimeError, match=r"took the memory of lm_head.weight"):
                start_engine(model, zero_config(3))
    del alive


@pytest.mark.parametrize(
    "scripts",
    [
        [
            resized_and_run,
            merged,
            mentioned_in_a_map,
            redrawn_and_run,
            with_matrix_initializers,
            written_by_its_shape,
            written_by_a_kept_shape,
            exported_and_written,
        ],
        pytest.param(
            [
                run_first,
                merged_with_dora,
                written_whole,
                written_by_its_width,
                copy.deepcopy,
                pickled_and_merged,
                filled_early_and_merged,
                changed_run_and_changed,
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["quick", "more"],
)
def test_a_script_that_needs_whole_tensors_gets_the_values_of_a_plain_build(scripts, llama):
    run_on_gpus(2, needing_whole_tensors, llama, scripts, backend="nccl")


def run_before_the_engine(folder, script, device, ranks):
    """The plain script has to gather the model to run it."""
    alive, tokens = HfDeepSpeedConfig(CONFIG), TOKENS[:1].to(device)
    torch.manual_seed(0)
    plain = script(causal_lm(folder, torch.bfloat16), [])
    with Gathered(plain.parameters()), torch.no_grad():
        expected = plain(tokens.to(own_gpu())).logits.cpu()
    with paraminit.enable():
        torch.manual_seed(0)
        model = script(causal_lm(folder, torch.bfloat16), [])
        for _ in range(2 if rank() in ranks else 0):
            with torch.inference_mode():
                logits = model(input_ids=tokens).logits
            assert logits.device == tokens.device
            torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=0.02)
        engine = start_engine(model, CONFIG)
    assert paraminit.fingerprint(engine) == paraminit.fingerprint(start_engine(plain, CONFIG))
    assert all(buffer.is_cuda for buffer in model.buffers())
    engine.backward(engine(tokens.to(own_gpu()), labels=tokens.to(own_gpu())).loss)
    del alive


def runs_before_the_engine(folder, cases):
    for script, device, ranks in cases:
        run_before_the_engine(folder, script, device, ranks)


@pytest.mark.parametrize(
    "cases",
    [
        [(with_dora, "cpu", [0]), (with_pissa, "cuda", [0, 1])],
        pytest.param(
            [(gathered, "cpu", [0, 1]), (run_while_gathered, "cpu", [1]), (counted, "cuda", [1])],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["quick", "more"],
)
def test_a_model_with_partitions_runs_before_the_engine_has_it(cases, llama):
    run_on_gpus(2, runs_before_the_engine, llama, cases, backend="nccl")


def run_alone_after_a_change(watch, folder):
    early_forward.PATIENCE = datetime.timedelta(seconds=0.1)
    alive = HfDeepSpeedConfig(CONFIG)
    model = gathered(causal_lm(folder, torch.bfloat16), [])
    if rank() == 0:
        with pytest.raises(paraminit.RankMismatchError, match=r"lm_head.weight.*on all ranks"):
            model(TOKENS[:1])
    model.model.embed_tokens.weight.data.zero_()
    start_engine(model, CONFIG)
    del alive


@pytest.mark.slow
def test_what_cannot_be_done_is_told_by_the_parameters_name(llama):
    first, _ = run_on_gpus(2, be_script, run_alone_after_a_change, True, llama, backend="nccl")
    assert "such as model.embed_tokens.weight are lost" in first.lines[-1]


def start_after_the_line_is_off(folder):
    alive, tokens = HfDeepSpeedConfig(CONFIG), TOKENS[:1].to(own_gpu())
    with paraminit.enable():
        model = run_while_gathered(causal_lm(folder, torch.bfloat16), [])
    start_engine(model, CONFIG)(tokens)
    assert all(map(zero.has_partition, model.parameters()))

    def drawn_from(seed):
        torch.manual_seed(seed)
        with paraminit.enable():
            unsharded = AutoModelForCausalLM.from_config(model.config)
        return paraminit.fingerprint(start_engine(unsharded, CONFIG))

    assert drawn_from(rank()) == drawn_from(0)
    del alive


@pytest.mark.slow
def test_an_engine_that_starts_after_disable_keeps_its_partitions(llama):
    run_on_gpus(2, start_after_the_line_is_off, llama, backend="nccl")
