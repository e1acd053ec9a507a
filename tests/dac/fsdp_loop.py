"""FSDP2 on two processes against an unsharded model on one. `test_wrappers.py` starts it."""

import copy
import os
import sys

import pytest
import torch
import torchattacks
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import dac

distributed.init_process_group("gloo")
rank, mesh = distributed.get_rank(), init_device_mesh("cpu", (2,))
torch.manual_seed(0)
x, y = torch.rand(24, 1, 4, 4), torch.arange(24) % 3
initial = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3))


def shard_model(model, *layers):
    for module in (*layers, model):  # the root keeps the other parameters
        fully_shard(module, mesh=mesh)
    return model


def assert_equal_weights(sharded, plain):
    sharded.reshard()
    weights = [parameter.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(weights, [*plain.parameters()])


def train_model(model, curriculum, batches):
    """Accumulate gradients over `batches`, and exchange them only after the last."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        for rows in batches:
            getattr(model, "set_requires_gradient_sync", bool)(rows is batches[-1])
            with curriculum.perturb(x[rows], y[rows]) as inputs:
                (cross_entropy(model(inputs), y[rows]) / len(batches)).backward()
        optimizer.step()
        curriculum.step()


def score_by_label(batch):
    """The first process has the samples of class 0, which stop at once."""
    return 9.0 * batch.y.clamp(max=1)


def build_pgd(model, **options):
    return dac.PGD(model, 0.05, steps=3, random_start=False, **options)


batches = y.argsort(stable=True)[:16].split(4)
paper_mode = {"duration": 2, "criterion": score_by_label}  # scored steps, then unscored ones
for build_attack, options in (
    (build_pgd, {}),
    (build_pgd, paper_mode),
    (lambda model: build_pgd(model, layer=model[1]), paper_mode),
    (lambda model: build_pgd(model, micro_batch_size=3), paper_mode),
    (lambda model: torchattacks.NIFGSM(model, steps=4), paper_mode),
):
    sharded, plain = copy.deepcopy(initial), copy.deepcopy(initial)
    shard_model(sharded, sharded[1])
    train_model(plain, dac.Curriculum(build_attack(plain), **options, synchronize=False), batches)
    curriculum = dac.Curriculum(build_attack(sharded), **options)
    train_model(sharded, curriculum, batches[2 * rank : 2 * rank + 2])
    assert_equal_weights(sharded, plain)

labels = plain(x).argmax(1)
for data in (x[:7], labels[:7]), ([(x[:1], labels[:1])],):
    actual = dac.evaluate(sharded, *data, eps=0.06, suite="pgd20", sharded=True, batch_size=2)
    expected = dac.evaluate(plain, *data, eps=0.06, suite="pgd20")
    assert (actual.samples, actual.robust) == (expected.samples, expected.robust)
own_rows = x[rank : 2 + 4 * rank], labels[rank : 2 + 4 * rank]
counts = [dac.evaluate(model, *own_rows, eps=0.06).robust for model in (sharded, plain)]
assert counts[0] == counts[1]

direct = dac.Rerun(lambda x, y, _: x + 0 * sharded(x).sum(), sharded, levels=1, threat=dac.Threat())
with pytest.raises(ValueError, match="called the sharded model directly"):
    dac.run_attack(direct, x, y)


class AveragedLoss(nn.Linear):
    """Communicates in each pass, as DETR's loss does."""

    def forward(self, x, targets):
        distributed.all_reduce(count := torch.tensor(float(len(x))))
        return (super().forward(x.flatten(1))[:, 0] - targets).square().sum() / count


attack = dac.PGD(AveragedLoss(16, 1), steps=2, task=dac.tasks.ModelLoss())
adversarial = dac.Curriculum(attack, 9, c_max=1e-9)(*own_rows)
assert (adversarial != own_rows[0]).flatten(1).any(1).all()


def train_in_trainer(is_sharded):
    from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

    from dac.hugging_face import AdversarialTrainer

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts))
    dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(12, (16, 6))]
    arguments = TrainingArguments(
        sys.argv[1],
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
    )
    attack = build_pgd(model, task=dac.tasks.CausalLM(), layer=model.get_input_embeddings())
    curriculum = dac.Curriculum(attack, 2, criterion=lambda batch: (batch.y[:, 1] % 2).float())
    if is_sharded:
        # Accelerate shards only on a GPU, and would wrap a model on a CPU in DDP.
        shard_model(model, *model.transformer.h)._is_accelerate_prepared = True
    AdversarialTrainer(model, arguments, None, dataset, curriculum=curriculum).train()
    return model


assert_equal_weights(train_in_trainer(is_sharded=True), train_in_trainer(is_sharded=False))
print("All assertions passed.", flush=True)
distributed.barrier()
os._exit(0)  # gloo's threads can abort an ordinary exit
