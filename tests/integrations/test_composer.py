"""`make test-composer` runs these, in an environment with the torch that Composer pins."""

import pytest
import torch
from torch import nn

pytest.importorskip("composer", reason="run `make test-composer`")

from composer import Callback, Event, Trainer
from composer.models import ComposerClassifier

from paraminit import LPGroupNorm, LPLayerNorm, NoEffectWarning
from paraminit.integrations.composer import LowPrecisionGroupNorm, LowPrecisionLayerNorm

each_algorithm = pytest.mark.parametrize("cls", [LowPrecisionGroupNorm, LowPrecisionLayerNorm])
each_event = pytest.mark.parametrize("event", [Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD])


class Watcher(Callback):
    """Notes the first event at which the model has a low-precision norm."""

    first = None

    def run_event(self, event, state, logger):
        if not self.first and isinstance(state.model.module[0], LPGroupNorm):
            self.first = event


class AutocastPrecision(Callback):
    """Trainer takes an AMP precision only with a GPU. Its state takes one anywhere."""

    def init(self, state, logger):
        state.precision = "amp_bf16"


class Net(nn.Sequential):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return super().forward(x).float()


def trainer_for(algorithms, *callbacks, amp=True, **options):
    torch.manual_seed(0)
    net = Net(nn.GroupNorm(2, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    data = torch.utils.data.TensorDataset(torch.randn(16, 8), torch.randint(2, (16,)))
    trainer = Trainer(
        model=ComposerClassifier(net, num_classes=2),
        optimizers=torch.optim.Adam(net.parameters(), lr=0.01),
        train_dataloader=torch.utils.data.DataLoader(data, batch_size=4),
        max_duration="2ep",
        algorithms=algorithms,
        callbacks=[AutocastPrecision(), *callbacks] if amp else [],
        device="cpu",
        progress_bar=False,
        **options,
    )
    return net, trainer


def both(event=Event.INIT):
    return [LowPrecisionGroupNorm(event), LowPrecisionLayerNorm(event)]


@each_event
def test_a_trainer_applies_them_at_their_event_and_trains_the_norms(event):
    watcher = Watcher()
    net, trainer = trainer_for(both(event), watcher)
    trainer.fit()
    assert (type(net[0]), type(net[2])) == (LPGroupNorm, LPLayerNorm)
    assert all((norm.weight != 1).all() for norm in (net[0], net[2]))
    # At INIT callbacks run before algorithms, and at other events after them.
    assert watcher.first is (Event.BEFORE_LOAD if event is Event.INIT else event)


@each_algorithm
def test_an_fp32_trainer_gets_a_warning_and_keeps_its_norms(cls):
    with pytest.warns(NoEffectWarning, match="'fp32'"):
        net, _ = trainer_for([cls()], amp=False)
    assert (type(net[0]), type(net[2])) == (nn.GroupNorm, nn.LayerNorm)


@each_algorithm
@each_event
def test_the_repr_rebuilds_it(cls, event):
    rebuilt = eval(repr(cls(apply_at=event)))
    assert type(rebuilt) is cls and rebuilt.apply_at is event and rebuilt.required_on_load()


@each_algorithm
@pytest.mark.parametrize("event", [Event.FIT_START, "init", None])
def test_other_events_are_refused(cls, event):
    with pytest.raises(ValueError, match=r"is applied at Event\.INIT"):
        cls(apply_at=event)


@pytest.mark.parametrize("given_again", [True, False])
def test_a_resumed_run_has_them_once_and_ends_like_an_unbroken_one(given_again, tmp_path):
    unbroken, trainer = trainer_for(both(), save_folder=str(tmp_path))
    trainer.fit()
    path = str(tmp_path / "ep1-ba4-rank0.pt")
    net, trainer = trainer_for(both() if given_again else [], load_path=path)
    trainer.fit()
    assert sorted(map(repr, trainer.state.algorithms)) == list(map(repr, both()))
    assert (type(net[0]), type(net[2])) == (LPGroupNorm, LPLayerNorm)
    torch.testing.assert_close(net.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
