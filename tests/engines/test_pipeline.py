"""A stage gets the whole model's values for its layers, and pays for no others."""

import torch
import torch.distributed as dist
from torch import nn

import paraminit
from tests.engines import jobs
from tests.engines.batched import on_ranks


def tower():
    return nn.Sequential(*[nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)])


def stage_of(model):
    return model[2 * dist.get_rank() :][:2]


@on_ranks(2)
def test_two_stages_equal_their_parts_of_the_plain_model_and_train_like_it():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, model, expected = dist.get_rank(), jobs.lazy(tower), jobs.plain(tower)
    part = stage_of(model)
    report = paraminit.materialize(part)
    assert report.bytes == 2 * 42 * 4
    assert [paraminit.is_lazy(layer) for layer in model] == [rank == 1] * 2 + [rank == 0] * 2
    jobs.assert_same_values(part, stage_of(expected))

    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, nn.MSELoss())
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (part, expected)]
    for inputs, labels in torch.randn(3, 2, 4, 6):
        losses = []
        schedule.step(inputs) if rank == 0 else schedule.step(target=labels, losses=losses)
        loss = nn.functional.mse_loss(expected(inputs), labels)
        loss.backward()
        if rank == 1:
            torch.testing.assert_close(sum(losses) / 2, loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(part.state_dict(), stage_of(expected).state_dict())


@on_ranks(2)
def test_stages_may_have_different_seeds():
    part = stage_of(jobs.lazy(tower, seed=dist.get_rank()))
    paraminit.materialize(part)
    jobs.assert_same_values(part, stage_of(jobs.plain(tower, seed=dist.get_rank())))


@on_ranks(2)
def test_a_model_whose_other_layers_were_deleted():
    model, expected = jobs.lazy(), jobs.plain()
    for each in (model, expected):
        del each.model.layers[0]
        each.model.embed_tokens = None  # the head still has the embedding's values
    report = paraminit.materialize(model)
    jobs.assert_same_values(model, expected)
    assert report.bytes == sum(t.nbytes for t in (*expected.parameters(), *expected.buffers()))
