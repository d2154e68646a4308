"""The stack frames of DTensor's constructors still say how a shard came about."""

from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from paraminit import tape
from paraminit.ranks.dtensor import local
from tests.compat.test_frames import linear, mesh  # noqa: F401
from tests.oracle import lazily


def test_a_shard_knows_whether_it_was_sent_or_is_the_ranks_own(mesh):  # noqa: F811
    def history(make, placement, **options):
        weight = lazily(linear).weight.detach()
        return tape.History(local(make(weight, mesh, [placement], **options)))

    sent = history(distribute_tensor, Shard(0))
    assert sent.sent_over == (mesh.get_group(),) and not sent.is_part
    assert not history(distribute_tensor, Shard(0), src_data_rank=1).sent_over
    assert history(DTensor.from_local, Shard(0)).is_part
    assert not history(DTensor.from_local, Replicate()).is_part
