import copy
import os
import signal

import pytest
import torch
from torch import nn

from adapters_lib.runner.data import ImageArray, ImageTransform, Split
from adapters_lib.runner.hardware import ExecutionContext
from adapters_lib.runner.storage import Checkpoint
from adapters_lib.runner.training import (
    EvaluationLoader,
    Method,
    Probe,
    TrainingConfig,
    TrainingMonitor,
    train,
)
from dac import PGD, Curriculum
from tests.helpers import DEVICE


@pytest.fixture
def split(xy):
    return Split.from_images(ImageArray(xy[0].cpu().numpy()), xy[1].cpu())


def test_non_finite_step_is_skipped_with_warning(model, split):
    multipliers = iter([1, torch.nan, 1])
    model[0].register_forward_hook(lambda module, inputs, output: output * next(multipliers))
    with pytest.warns(UserWarning, match="Step 1 had a non-finite gradient"):
        training = train(Method(model), split, TrainingConfig(3))
    assert training.summarize()["skipped_steps"] == 1
    assert training.summarize()["warnings"] == ["1 of 3 steps were non-finite, and were skipped."]
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.filterwarnings("ignore:Step 1")
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_step_with_an_infinite_loss_changes_no_weight_or_statistic(model, split, optimizer):
    offsets, states = iter([0, torch.inf]), []

    class OffsetMethod(Method):
        def compute_loss(self, batch, adversarial):
            loss, metrics = super().compute_loss(batch, adversarial)
            return loss + next(offsets), metrics

    def store_state(history):
        state = model.state_dict().items()
        states.append({name: t.clone() for name, t in state if t.is_floating_point()})

    config = TrainingConfig(2, optimizer=optimizer, awp=0.1)
    train(OffsetMethod(model), split, config, on_step=store_state)
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_attack_and_loss_receive_the_prepared_targets(model, split):
    received = []

    class EmbeddingMethod(Method):
        def prepare_targets(self, batch):
            received.append(self.model(batch.x))
            return received[-1]

        def compute_loss(self, batch, adversarial):
            received.append(batch.targets)
            return (self.model(adversarial) - batch.targets).square().mean(), {}

    method = EmbeddingMethod(model, lambda x, targets: received.append(targets) or x / 2)
    (record,) = train(method, split, TrainingConfig(1)).history
    assert received[0] is received[1] is received[2]
    assert (received[0].requires_grad, set(record)) == (False, {"loss", "lr", "passes", "seconds"})


@pytest.mark.parametrize("micro_batch", [16, 5, 1])
def test_micro_batches_match_full_batch_loop(split, micro_batch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 5)).to(DEVICE)
    reference, (x, y) = copy.deepcopy(model), split.load_tensors(DEVICE)
    optimizer = torch.optim.AdamW(reference.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4, eta_min=1e-6)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(reference(x), y).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    train(
        Method(model),
        split,
        TrainingConfig(4, 16, micro_batch, 0.01, schedule="cosine", clip_norm=0.5),
    )
    torch.testing.assert_close(model[1].weight, reference[1].weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("number", "recipe"),
    [(signal.SIGINT, {}), (signal.SIGTERM, {"optimizer": "muon", "average": 0.5, "awp": 0.05})],
)
def test_signal_saves_checkpoint_and_resume_is_exact(model, split, tmp_path, number, recipe):
    config = TrainingConfig(8, 6, 4, transform=ImageTransform(8, shift=1, flip=True), **recipe)

    def train_copy(**options):
        model_copy = copy.deepcopy(model)
        torch.rand(len(options))  # the caller's random state must not matter
        training = train(
            Method(model_copy, Curriculum(PGD(model_copy, steps=3), 8)), split, config, **options
        )
        return model_copy.state_dict(), [record["loss"] for record in training.history]

    checkpoint = Checkpoint(tmp_path / "state", interval_seconds=1e9)
    with pytest.raises(KeyboardInterrupt):
        train_copy(
            checkpoint=checkpoint, on_step=lambda h: len(h) == 3 and os.kill(os.getpid(), number)
        )
    resumed_at = []
    resumed = train_copy(
        checkpoint=checkpoint, on_step=lambda history: resumed_at.append(len(history))
    )
    assert resumed_at == [4, 5, 6, 7, 8]
    torch.testing.assert_close(resumed, train_copy(), atol=0, rtol=0)


def test_checkpoint_restores_a_second_optimizer_and_averaged_weights(tmp_path):
    def build_components():
        model = nn.Linear(3, 2)
        return model, {
            "weight_optimizer": torch.optim.AdamW([model.weight]),
            "bias_optimizer": torch.optim.SGD([model.bias], 0.1, momentum=0.9),
            "average": torch.optim.swa_utils.AveragedModel(model),
        }

    def run_step(model, components):
        model.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        components["weight_optimizer"].step()
        components["bias_optimizer"].step()
        components["average"].update_parameters(model)
        return model.state_dict(), components["average"].state_dict()

    original, restored, checkpoint = (
        build_components(),
        build_components(),
        Checkpoint(tmp_path / "state"),
    )
    run_step(*original)
    checkpoint.save(*original, [{"loss": 1.0}])
    assert checkpoint.restore(*restored) == [{"loss": 1.0}]
    torch.testing.assert_close(run_step(*restored), run_step(*original), atol=0, rtol=0)
    with pytest.raises(ValueError, match=r"has the entries .*'average'.* expected"):
        checkpoint.restore(restored[0], {})


def test_monitor_warns_on_accuracy_collapse(model, split, capsys):
    context, logged = ExecutionContext(torch.device(DEVICE)), []
    probe = Probe(EvaluationLoader(split, ImageTransform(8), context, 8), 0.01)

    def corrupt_model(history):
        if len(history) == 15:
            model[-1].bias.data[split.labels.bincount(minlength=5).argmin()] = 1e3
        monitor(history)

    model[1].momentum = 0.0
    monitor = TrainingMonitor("net", model, 20, probe, lambda *row: logged.append(row))
    with pytest.warns(UserWarning, match="net has collapsed.* by step 20"):
        history = train(
            Method(model), split, TrainingConfig(20, lr=1e-6), probe=probe, on_step=corrupt_model
        ).history
    assert [step for step, record in enumerate(history, 1) if "collapsed" in record] == [20]
    assert "of training left" in capsys.readouterr().err
    assert logged[9][0]["net/clean_accuracy"] == 1


def test_keep_best_restores_an_earlier_checkpoint_after_resume(model, split, tmp_path):
    context, checkpoint = ExecutionContext(torch.device(DEVICE)), Checkpoint(tmp_path / "state")
    probe = Probe(EvaluationLoader(split, ImageTransform(8), context, 8), 1e-4)
    config, snapshots = TrainingConfig(20, lr=1e-6, keep_best=True), {}

    def corrupt_and_interrupt(history):
        snapshots[len(history)] = copy.deepcopy(model.state_dict())
        if len(history) == 15:
            model[-1].bias.data[split.labels.bincount(minlength=5).argmin()] = 1e3
            os.kill(os.getpid(), signal.SIGINT)

    model[1].momentum = 0.0
    options = {"checkpoint": checkpoint, "probe": probe, "on_step": corrupt_and_interrupt}
    with pytest.raises(KeyboardInterrupt):
        train(Method(model), split, config, **options)
    history = train(Method(model), split, config, **options).history
    assert [step for step, record in enumerate(history, 1) if "selected" in record] == [10]
    torch.testing.assert_close(model.state_dict(), snapshots[10], atol=0, rtol=0)
