# Written by `make docs`, from api.py and the options. Edit those, not this file.
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from adapters_lib.api import Images, Model, StrPath
from adapters_lib.runner.recipe import Classifier as Classifier
from adapters_lib.runner.storage import Run as Run

@overload
def train_classifier(
    *,
    data: Any = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu', 'madry', 'trades', 'mart', 'awp', 'n-fgsm'] = ...,
    config: str | Path | None = ...,
    image_column: str | None = ...,
    label_column: str | None = ...,
    split_column: str | None = ...,
    device: str = ...,
    precision: Literal['auto', 'fp32', 'bf16'] = ...,
    class_names: str | Path | Sequence[str] | None = ...,
    seed: int = ...,
    micro_batch: int = ...,
    replay: bool = ...,
    save_every: float = ...,
    log_with: Sequence[str] = ...,
    image_size: int | None = ...,
    resize: Literal['model', 'square'] | None = ...,
    mean: float | Sequence[float] | None = ...,
    std: float | Sequence[float] | None = ...,
    norm: Literal['linf', 'l2', 'l1'] | Sequence[Literal['linf', 'l2', 'l1']] = ...,
    eps: float | str | tuple[float | str, ...] | None = ...,
    model: Any = ...,
    weights: str | Path | None = ...,
    from_scratch: bool = ...,
    lora: bool = ...,
    rank: int = ...,
    extra_data: str | None = ...,
    extra_ratio: float = ...,
    method: Literal['dac', 'pgd', 'n-fgsm', 'clean'] = ...,
    attack: str = ...,
    attack_steps: int | None = ...,
    objective: Literal['at', 'trades', 'mart'] = ...,
    beta: float = ...,
    label_smoothing: float = ...,
    steps: int | None = ...,
    epochs: float | None = ...,
    batch_size: int | None = ...,
    optimizer: Literal['muon', 'adamw', 'sgd'] = ...,
    schedule: Literal['cosine', 'step', 'cyclic'] = ...,
    milestones: Sequence[float] = ...,
    lr: float | None = ...,
    weight_decay: float = ...,
    average: float = ...,
    awp: float = ...,
    awp_gradient: Literal['previous', 'current'] = ...,
    crop: float | None = ...,
    shift: int | None = ...,
    flip: bool | None = ...,
    augment: bool | None = ...,
    validation_share: float = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] = ...,
    test_samples: int | Literal['all'] = ...,
) -> Run:
    """`dac train`: train or resume, then evaluate. Return the finished run.

    Here and in the functions below, `model` may also be the function itself, or a module to copy,
    and `data` a torch or Hugging Face dataset. A list of values gives a list of runs.

    Args:
        data: Required. Class directories, a label table, an .npz file, a CoOp split file, or a
            dataset's name.
        out: Required. The run directory. Repeat the command to resume.
        preset: Default values that the other options override: the device's, or a paper's baseline.
        config: A TOML file of these options. Flags override it.
        image_column: The heading or number of a label table's column of images, if several are
            possible.
        label_column: The same for its column of labels.
        split_column: The same for its column of train, val and test.
        device: A torch device, such as cpu or cuda:1. By default the accelerator, if there is one.
        precision: By default Accelerate's setting, or bf16 where supported. Weights stay in fp32.
        class_names: A text file of readable names: one per line, or as `directory,name` rows.
        seed: Seeds image sampling, adapter initialisation, batch order and the attacks' random
            starts.
        micro_batch: The maximum number of images per forward pass. Up to 64 px, 128 unless given.
        replay: On an NVIDIA GPU, replay each step as CUDA graphs. See docs/scaling.md.
        save_every: Seconds between checkpoints.
        log_with: Accelerate trackers for each step's statistics, such as tensorboard or wandb.
        image_size: The side of the square images that --model takes. By default its config's, or
            the data's.
        resize: Resize as the model's library does, or to the centre square. See docs/train.md.
        mean: Subtracted from pixels in [0, 1], per channel. By default the model config's, or 0.
        std: What they are then divided by. By default the model config's, or 1.
        norm: The norm of eps. With several, each image trains on the attack that raises its loss
            most.
        eps: The budget in each norm, for pixels from 0 to 1. By default 8/255, or 4/255 over 64 px.
        model: Required. A timm name, a Hugging Face id or directory, or module:function, given the
            class count.
        weights: A state dict to start from, as safetensors or from torch.save.
        from_scratch: Start a timm or Hugging Face architecture from random weights.
        lora: Train only low-rank adapters and the head.
        rank: The rank of each adapter.
        extra_data: More labelled images, such as generated ones, to train on and never to validate
            or test.
        extra_ratio: The fraction of each batch that --extra-data gives.
        method: The curriculum, full strength, N-FGSM or no attack. The weight update stays the
            same.
        attack: pgd is dac's own. Or a torchattacks class, such as PGD, APGD or CW.
        attack_steps: The attack's full strength. By default 10 for pgd, and a torchattacks class's
            own.
        objective: Cross-entropy on attacked images, or a loss that also takes the clean ones.
        beta: The weight of the divergence between clean and attacked predictions.
        label_smoothing: The probability mass that each label spreads over all classes.
        steps: Optimiser steps. By default 10 epochs (cpu preset) or 50 (gpu), and at least 400
            steps.
        epochs: The length of training, in passes over the training images.
        batch_size: Images per step, over all processes. By default 128, or 32 for a pretrained
            model.
        optimizer: Muon on the hidden weights and AdamW on the rest, AdamW, or SGD with momentum
            0.9.
        schedule: The learning rate: a cosine, a tenth at each milestone, or a linear rise and fall.
        milestones: Fractions of the steps.
        lr: The peak learning rate. By default chosen by the model and optimiser: see docs/train.md.
        weight_decay: Decoupled weight decay. For SGD it is an L2 penalty, of 0.0005 unless given.
        average: The window of the weight average, as a fraction of the steps. 0 turns it off.
        awp: The size of the weight perturbation, relative to each weight. 0 turns it off.
        awp_gradient: Perturb along the last step's gradient, which is free, or a new one, as the
            paper does.
        crop: The minimum fraction of the area in a random crop. By default 0.5, or 1 up to 64 px.
        shift: The largest random shift in pixels. Up to 64 px, 1/16 of the size, or 1/8 for a
            paper.
        flip: Flip training images at random. By default on, if a test on the images allows it.
        augment: Apply TrivialAugment. By default on for a pretrained model over 64 px, if a test
            allows.
        validation_share: The fraction held out to select a checkpoint, without a val split. 0 keeps
            the last.
        suite: The attacks of the final evaluation.
        test_samples: The maximum number of test images in the final evaluation.
    """

@overload
def train_classifier(
    *,
    data: Any | Sequence[Any] = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu', 'madry', 'trades', 'mart', 'awp', 'n-fgsm'] | Sequence[Any] = ...,
    config: str | Path | None = ...,
    image_column: str | None | Sequence[Any] = ...,
    label_column: str | None | Sequence[Any] = ...,
    split_column: str | None | Sequence[Any] = ...,
    device: str | Sequence[Any] = ...,
    precision: Literal['auto', 'fp32', 'bf16'] | Sequence[Any] = ...,
    class_names: str | Path | Sequence[str] | None | Sequence[Any] = ...,
    seed: int | Sequence[Any] = ...,
    micro_batch: int | Sequence[Any] = ...,
    replay: bool | Sequence[Any] = ...,
    save_every: float | Sequence[Any] = ...,
    log_with: Sequence[str] | Sequence[Any] = ...,
    image_size: int | None | Sequence[Any] = ...,
    resize: Literal['model', 'square'] | None | Sequence[Any] = ...,
    mean: float | Sequence[float] | None | Sequence[Any] = ...,
    std: float | Sequence[float] | None | Sequence[Any] = ...,
    norm: Literal['linf', 'l2', 'l1'] | Sequence[Literal['linf', 'l2', 'l1']] | Sequence[Any] = ...,
    eps: float | str | Sequence[float | str] | None | Sequence[Any] = ...,
    model: Any | Sequence[Any] = ...,
    weights: str | Path | None | Sequence[Any] = ...,
    from_scratch: bool | Sequence[Any] = ...,
    lora: bool | Sequence[Any] = ...,
    rank: int | Sequence[Any] = ...,
    extra_data: str | None | Sequence[Any] = ...,
    extra_ratio: float | Sequence[Any] = ...,
    method: Literal['dac', 'pgd', 'n-fgsm', 'clean'] | Sequence[Any] = ...,
    attack: str | Sequence[Any] = ...,
    attack_steps: int | None | Sequence[Any] = ...,
    objective: Literal['at', 'trades', 'mart'] | Sequence[Any] = ...,
    beta: float | Sequence[Any] = ...,
    label_smoothing: float | Sequence[Any] = ...,
    steps: int | None | Sequence[Any] = ...,
    epochs: float | None | Sequence[Any] = ...,
    batch_size: int | None | Sequence[Any] = ...,
    optimizer: Literal['muon', 'adamw', 'sgd'] | Sequence[Any] = ...,
    schedule: Literal['cosine', 'step', 'cyclic'] | Sequence[Any] = ...,
    milestones: Sequence[float] | Sequence[Any] = ...,
    lr: float | None | Sequence[Any] = ...,
    weight_decay: float | Sequence[Any] = ...,
    average: float | Sequence[Any] = ...,
    awp: float | Sequence[Any] = ...,
    awp_gradient: Literal['previous', 'current'] | Sequence[Any] = ...,
    crop: float | None | Sequence[Any] = ...,
    shift: int | None | Sequence[Any] = ...,
    flip: bool | None | Sequence[Any] = ...,
    augment: bool | None | Sequence[Any] = ...,
    validation_share: float | Sequence[Any] = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] | Sequence[Any] = ...,
    test_samples: int | Literal['all'] | Sequence[Any] = ...,
) -> list[Run]:
    """With a list of values for an option, return a run for each."""

@overload
def train_clip(
    *,
    data: Any = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu', 'paper', 'tecoa'] = ...,
    config: str | Path | None = ...,
    image_column: str | None = ...,
    label_column: str | None = ...,
    split_column: str | None = ...,
    device: str = ...,
    precision: Literal['auto', 'fp32', 'bf16'] = ...,
    class_names: str | Path | Sequence[str] | None = ...,
    seed: int = ...,
    micro_batch: int = ...,
    replay: bool = ...,
    save_every: float = ...,
    log_with: Sequence[str] = ...,
    norm: Literal['linf', 'l2', 'l1'] | Sequence[Literal['linf', 'l2', 'l1']] = ...,
    eps: float | str | tuple[float | str, ...] | None = ...,
    method: Literal['dac', 'clean', 'pgd', 'zero-shot'] = ...,
    model: Any = ...,
    weights: str | Path = ...,
    prompt: str = ...,
    shots: int | Literal['all'] = ...,
    extra_data: str | Path | None = ...,
    encoders: Literal['image', 'text', 'both'] = ...,
    layers: Sequence[Literal['q', 'k', 'v', 'out', 'mlp']] = ...,
    rank: int = ...,
    alpha: float = ...,
    dropout: float = ...,
    overshoot: float = ...,
    attack: Literal['pgd', 'torchattacks-pgd', 'torchattacks-cw', 'torchattacks-ead'] = ...,
    attack_steps: int = ...,
    rule: Literal['default', 'paper'] = ...,
    c_max: float = ...,
    eps_ramp: float | None = ...,
    beta: float = ...,
    anchor: Literal['pretrained', 'adapted'] = ...,
    steps: int = ...,
    batch_size: int = ...,
    optimizer: Literal['adamw', 'muon'] = ...,
    lr: float = ...,
    warm_up: float = ...,
    weight_decay: float = ...,
    clip_norm: float = ...,
    average: float = ...,
    awp: float = ...,
    keep: float = ...,
    crop: float = ...,
    flip: bool | None = ...,
    augment: bool | None = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] = ...,
    test_samples: int | Literal['all'] = ...,
) -> Run:
    """`dac clip train`: train or resume, then evaluate. Return the finished run.

    Args:
        data: Required. Class directories, a label table, an .npz file, a CoOp split file, or a
            dataset's name.
        out: Required. The run directory. Repeat the command to resume.
        preset: Default values that the other options override: the device's, DAC-LoRA's or TeCoA's.
        config: A TOML file of these options. Flags override it.
        image_column: The heading or number of a label table's column of images, if several are
            possible.
        label_column: The same for its column of labels.
        split_column: The same for its column of train, val and test.
        device: A torch device, such as cpu or cuda:1. By default the accelerator, if there is one.
        precision: By default Accelerate's setting, or bf16 where supported. Weights stay in fp32.
        class_names: A text file of readable names: one per line, or as `directory,name` rows.
        seed: Seeds image sampling, adapter initialisation, batch order and the attacks' random
            starts.
        micro_batch: The maximum number of images per forward pass. Lower it to save memory.
        replay: On an NVIDIA GPU, replay each step as CUDA graphs. See docs/scaling.md.
        save_every: Seconds between checkpoints.
        log_with: Accelerate trackers for each step's statistics, such as tensorboard or wandb.
        norm: The norm of eps. With several, each image trains on the attack that raises its loss
            most.
        eps: The budget in each norm, for pixels from 0 to 1.
        method: The curriculum, or a baseline: no attack, a fixed full-strength attack, or no
            training.
        model: An open_clip architecture, or hf-hub:NAME, or a transformers id or directory.
        weights: A tag, a file, or a directory with open_clip_config.json. For a model with one tag,
            that.
        prompt: The text for each class, with {} for its name.
        shots: Training images per class, or all.
        extra_data: A directory of unlabelled images. Each step also holds a batch of their
            embeddings.
        encoders: Which encoders get adapters.
        layers: Which layers of each block get adapters. Convolutions count as mlp.
        rank: The rank of each adapter.
        alpha: Adapters are scaled by alpha / sqrt(rank).
        dropout: Dropout on the adapters' inputs.
        overshoot: While most attacked training images are correct, eps grows up to this multiple.
        attack: The training attack. C&W and EAD are projected into the budget.
        attack_steps: The number of attack steps at full strength. For --method pgd, 10 unless
            given.
        rule: Checks against the full attack, or absolute FOSC with a threshold that decays to zero.
        c_max: The paper rule's initial threshold, on the FOSC of the batch's mean loss.
        eps_ramp: Grow eps linearly over this fraction of the steps. By default the rule controls
            eps.
        beta: The weight of the cosine loss between clean and attacked features.
        anchor: Which model gives the clean features. The paper's is the adapted one.
        steps: Optimiser steps. The cpu preset takes fewer without bf16.
        batch_size: Images per step, over all processes.
        optimizer: The adapters' optimiser.
        lr: The peak learning rate, which decays on a cosine schedule.
        warm_up: The fraction of the steps for the learning rate's warm-up.
        weight_decay: The decoupled weight decay.
        clip_norm: The maximum gradient norm, or 0 for no clipping.
        average: Average the adapters over this last fraction of the steps, or 0 for no averaging.
        awp: The adversarial weight perturbation, relative to each matrix's norm, or 0 for none.
        keep: The fraction of the trained update to keep. Less than 1 recovers clean accuracy.
        crop: The minimum fraction of an image's area that a random crop keeps.
        flip: Flip training images at random. By default on, if a test on the images allows it.
        augment: Apply TrivialAugment to training images. By default on, if a test on the images
            allows it.
        suite: The attacks of the final evaluation.
        test_samples: The maximum number of test images in the final evaluation.
    """

@overload
def train_clip(
    *,
    data: Any | Sequence[Any] = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu', 'paper', 'tecoa'] | Sequence[Any] = ...,
    config: str | Path | None = ...,
    image_column: str | None | Sequence[Any] = ...,
    label_column: str | None | Sequence[Any] = ...,
    split_column: str | None | Sequence[Any] = ...,
    device: str | Sequence[Any] = ...,
    precision: Literal['auto', 'fp32', 'bf16'] | Sequence[Any] = ...,
    class_names: str | Path | Sequence[str] | None | Sequence[Any] = ...,
    seed: int | Sequence[Any] = ...,
    micro_batch: int | Sequence[Any] = ...,
    replay: bool | Sequence[Any] = ...,
    save_every: float | Sequence[Any] = ...,
    log_with: Sequence[str] | Sequence[Any] = ...,
    norm: Literal['linf', 'l2', 'l1'] | Sequence[Literal['linf', 'l2', 'l1']] | Sequence[Any] = ...,
    eps: float | str | Sequence[float | str] | Sequence[Any] = ...,
    method: Literal['dac', 'clean', 'pgd', 'zero-shot'] | Sequence[Any] = ...,
    model: Any | Sequence[Any] = ...,
    weights: str | Path | Sequence[Any] = ...,
    prompt: str | Sequence[Any] = ...,
    shots: int | Literal['all'] | Sequence[Any] = ...,
    extra_data: str | Path | None | Sequence[Any] = ...,
    encoders: Literal['image', 'text', 'both'] | Sequence[Any] = ...,
    layers: Sequence[Literal['q', 'k', 'v', 'out', 'mlp']] | Sequence[Any] = ...,
    rank: int | Sequence[Any] = ...,
    alpha: float | Sequence[Any] = ...,
    dropout: float | Sequence[Any] = ...,
    overshoot: float | Sequence[Any] = ...,
    attack: Literal['pgd', 'torchattacks-pgd', 'torchattacks-cw', 'torchattacks-ead'] | Sequence[Any] = ...,
    attack_steps: int | Sequence[Any] = ...,
    rule: Literal['default', 'paper'] | Sequence[Any] = ...,
    c_max: float | Sequence[Any] = ...,
    eps_ramp: float | None | Sequence[Any] = ...,
    beta: float | Sequence[Any] = ...,
    anchor: Literal['pretrained', 'adapted'] | Sequence[Any] = ...,
    steps: int | Sequence[Any] = ...,
    batch_size: int | Sequence[Any] = ...,
    optimizer: Literal['adamw', 'muon'] | Sequence[Any] = ...,
    lr: float | Sequence[Any] = ...,
    warm_up: float | Sequence[Any] = ...,
    weight_decay: float | Sequence[Any] = ...,
    clip_norm: float | Sequence[Any] = ...,
    average: float | Sequence[Any] = ...,
    awp: float | Sequence[Any] = ...,
    keep: float | Sequence[Any] = ...,
    crop: float | Sequence[Any] = ...,
    flip: bool | None | Sequence[Any] = ...,
    augment: bool | None | Sequence[Any] = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] | Sequence[Any] = ...,
    test_samples: int | Literal['all'] | Sequence[Any] = ...,
) -> list[Run]:
    """With a list of values for an option, return a run for each."""

@overload
def train_encoder(
    *,
    data: Any = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu'] = ...,
    config: str | Path | None = ...,
    image_column: str | None = ...,
    label_column: str | None = ...,
    split_column: str | None = ...,
    device: str = ...,
    precision: Literal['auto', 'fp32', 'bf16'] = ...,
    class_names: str | Path | Sequence[str] | None = ...,
    seed: int = ...,
    micro_batch: int = ...,
    replay: bool = ...,
    save_every: float = ...,
    log_with: Sequence[str] = ...,
    image_size: int | None = ...,
    resize: Literal['model', 'square'] | None = ...,
    mean: float | Sequence[float] | None = ...,
    std: float | Sequence[float] | None = ...,
    norm: Literal['linf', 'l2', 'l1'] | Sequence[Literal['linf', 'l2', 'l1']] = ...,
    eps: float | str | tuple[float | str, ...] | None = ...,
    model: Any = ...,
    weights: str | Path | None = ...,
    lora: bool = ...,
    rank: int = ...,
    patch_tokens: bool = ...,
    method: Literal['dac', 'pgd'] = ...,
    attack_steps: int = ...,
    overshoot: float = ...,
    steps: int = ...,
    batch_size: int = ...,
    lr: float = ...,
    weight_decay: float = ...,
    crop: float = ...,
    flip: bool = ...,
    prompt: str = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] = ...,
    test_samples: int | Literal['all'] = ...,
) -> Run:
    """`dac encoder train`: train or resume, then evaluate. Return the finished run.

    Args:
        data: Required. Class directories, a label table, an .npz file, a CoOp split file, or a
            dataset's name.
        out: Required. The run directory. Repeat the command to resume.
        preset: Default values that the other options override. By default the preset for the
            device.
        config: A TOML file of these options. Flags override it.
        image_column: The heading or number of a label table's column of images, if several are
            possible.
        label_column: The same for its column of labels.
        split_column: The same for its column of train, val and test.
        device: A torch device, such as cpu or cuda:1. By default the accelerator, if there is one.
        precision: By default Accelerate's setting, or bf16 where supported. Weights stay in fp32.
        class_names: A text file of readable names: one per line, or as `directory,name` rows.
        seed: Seeds image sampling, adapter initialisation, batch order and the attacks' random
            starts.
        micro_batch: The maximum number of images per forward pass. Lower it to save memory.
        replay: On an NVIDIA GPU, replay each step as CUDA graphs. See docs/scaling.md.
        save_every: Seconds between checkpoints.
        log_with: Accelerate trackers for each step's statistics, such as tensorboard or wandb.
        image_size: The side of the square images that --model takes. By default its config's, or
            the data's.
        resize: Resize as the model's library does, or to the centre square. See docs/train.md.
        mean: Subtracted from pixels in [0, 1], per channel. By default the model config's, or 0.
        std: What they are then divided by. By default the model config's, or 1.
        norm: The norm of eps. With several, each image trains on the attack that raises its loss
            most.
        eps: The budget in each norm, for pixels from 0 to 1.
        model: Required. A timm or open_clip name, or a Hugging Face id or directory.
        weights: A state dict to start from, or an open_clip tag.
        lora: Train low-rank adapters, not all weights.
        rank: The rank of each adapter.
        patch_tokens: Also hold the last layer's tokens, which vision-language models read.
        method: The curriculum, or FARE's attack at full strength on every step.
        attack_steps: The number of attack steps at full strength. For --method pgd, 10 unless
            given.
        overshoot: Train at this multiple of eps, which makes up for the shorter attack.
        steps: Optimiser steps.
        batch_size: Images per step, over all processes.
        lr: AdamW's peak learning rate, on a cosine schedule. With --lora, 0.001 unless given.
        weight_decay: Decoupled weight decay.
        crop: The minimum fraction of an image's area that a random crop keeps.
        flip: Flip training images at random. The target is the flipped image's own embedding.
        prompt: The text for each class in zero-shot accuracy, with {} for its name.
        suite: The attacks of the final evaluation.
        test_samples: The maximum number of held-out images in the final evaluation.
    """

@overload
def train_encoder(
    *,
    data: Any | Sequence[Any] = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu'] | Sequence[Any] = ...,
    config: str | Path | None = ...,
    image_column: str | None | Sequence[Any] = ...,
    label_column: str | None | Sequence[Any] = ...,
    split_column: str | None | Sequence[Any] = ...,
    device: str | Sequence[Any] = ...,
    precision: Literal['auto', 'fp32', 'bf16'] | Sequence[Any] = ...,
    class_names: str | Path | Sequence[str] | None | Sequence[Any] = ...,
    seed: int | Sequence[Any] = ...,
    micro_batch: int | Sequence[Any] = ...,
    replay: bool | Sequence[Any] = ...,
    save_every: float | Sequence[Any] = ...,
    log_with: Sequence[str] | Sequence[Any] = ...,
    image_size: int | None | Sequence[Any] = ...,
    resize: Literal['model', 'square'] | None | Sequence[Any] = ...,
    mean: float | Sequence[float] | None | Sequence[Any] = ...,
    std: float | Sequence[float] | None | Sequence[Any] = ...,
    norm: Literal['linf', 'l2', 'l1'] | Sequence[Literal['linf', 'l2', 'l1']] | Sequence[Any] = ...,
    eps: float | str | Sequence[float | str] | Sequence[Any] = ...,
    model: Any | Sequence[Any] = ...,
    weights: str | Path | None | Sequence[Any] = ...,
    lora: bool | Sequence[Any] = ...,
    rank: int | Sequence[Any] = ...,
    patch_tokens: bool | Sequence[Any] = ...,
    method: Literal['dac', 'pgd'] | Sequence[Any] = ...,
    attack_steps: int | Sequence[Any] = ...,
    overshoot: float | Sequence[Any] = ...,
    steps: int | Sequence[Any] = ...,
    batch_size: int | Sequence[Any] = ...,
    lr: float | Sequence[Any] = ...,
    weight_decay: float | Sequence[Any] = ...,
    crop: float | Sequence[Any] = ...,
    flip: bool | Sequence[Any] = ...,
    prompt: str | Sequence[Any] = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] | Sequence[Any] = ...,
    test_samples: int | Literal['all'] | Sequence[Any] = ...,
) -> list[Run]:
    """With a list of values for an option, return a run for each."""

@overload
def train_d3(
    *,
    data: Any = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu', 'paper'] = ...,
    config: str | Path | None = ...,
    image_column: str | None = ...,
    label_column: str | None = ...,
    split_column: str | None = ...,
    device: str = ...,
    precision: Literal['auto', 'fp32', 'bf16'] = ...,
    class_names: str | Path | Sequence[str] | None = ...,
    seed: int = ...,
    micro_batch: int = ...,
    replay: bool = ...,
    save_every: float = ...,
    log_with: Sequence[str] = ...,
    adapters: Sequence[Literal['ca-ce', 'ca-rce', 'ra-ce', 'ra-rce']] = ...,
    divergences: Sequence[Literal['jsd', 'skl']] = ...,
    fusion: Literal['equal', 'logistic'] = ...,
    rule: Literal['margin', 'guarded', 'paper', 'confident', 'robust'] = ...,
    safety_cost: float = ...,
    overruled: float = ...,
    suspicious: float = ...,
    rejected: float = ...,
    abstain_below: float = ...,
    on_reject: Literal['raise', 'nan', 'answer'] = ...,
    norm: Literal['linf', 'l2'] = ...,
    eps: float | str | tuple[float | str, ...] | None = ...,
    weights: str | Path = ...,
    stem: Literal['imagenet', 'cifar'] = ...,
    image_size: int = ...,
    size: int = ...,
    temperature: float = ...,
    focus: float = ...,
    method: Literal['dac', 'pgd'] = ...,
    overshoot: float = ...,
    attack_steps: int = ...,
    eps_ramp: float | None = ...,
    steps: int = ...,
    clean_share: float = ...,
    warm_start: float = ...,
    distill: float = ...,
    batch_size: int = ...,
    optimizer: Literal['muon', 'adamw'] = ...,
    lr: float = ...,
    weight_decay: float = ...,
    average: float = ...,
    awp: float = ...,
    shift: int = ...,
    flip: bool | None = ...,
    calibration_share: float = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] = ...,
    attacks: Sequence[Literal['transfer', 'adaptive', 'detector-aware', 'selective', 'orthogonal', 'consensus', 'routing', 'cw', 'ead']] = ...,
    test_samples: int | Literal['all'] = ...,
) -> Run:
    """`dac d3 train`: train or resume, calibrate, then evaluate. Return the finished run.

    Args:
        data: Required. Class directories, a label table, an .npz file, a CoOp split file, or a
            dataset's name.
        out: Required. The run directory. Repeat the command to resume.
        preset: Default values that the other options override. By default the preset for the
            device.
        config: A TOML file of these options. Flags override it.
        image_column: The heading or number of a label table's column of images, if several are
            possible.
        label_column: The same for its column of labels.
        split_column: The same for its column of train, val and test.
        device: A torch device, such as cpu or cuda:1. By default the accelerator, if there is one.
        precision: By default Accelerate's setting, or bf16 where supported. Weights stay in fp32.
        class_names: A text file of readable names: one per line, or as `directory,name` rows.
        seed: Seeds image sampling, adapter initialisation, batch order and the attacks' random
            starts.
        micro_batch: The maximum number of images per forward pass, which is also the batch norms'
            batch.
        replay: On an NVIDIA GPU, replay each step as CUDA graphs. See docs/scaling.md.
        save_every: Seconds between checkpoints.
        log_with: Accelerate trackers for each step's statistics, such as tensorboard or wandb.
        adapters: Clean (ca) and robust (ra) adapters, under cross-entropy (ce) or its reverse
            (rce).
        divergences: Jensen-Shannon, symmetric KL or both.
        fusion: Average the standardised divergences, or fit weights on attacked calibration images.
        rule: The routing rule, which selects the adapter that classifies an image. See docs/d3.md.
        safety_cost: The percentage points of worst-case safety to give up for clean accuracy.
        overruled: Under the guarded rule, the fraction of clean images routed to the robust
            adapter.
        suspicious: The quantile of clean scores above which an image is suspicious.
        rejected: The quantile above which it is rejected.
        abstain_below: Reject only if the selected adapter's confidence is at most this. 0 never
            rejects.
        on_reject: What `model(images)` does with a rejected image in Python. See docs/d3.md.
        norm: The norm of eps. The attacks on the routed system exist only in these.
        eps: The budget, for pixels from 0 to 1. Over 64 px, 4/255 unless given.
        weights: A timm name of ImageNet weights for ResNet-18, or a file of them.
        stem: The standard stem, on images upsampled by 2, or a 3 x 3 stem with no pooling.
        image_size: The side length to which images are resized. eps applies at this size.
        size: The hidden width of each adapter.
        temperature: RCE-TF's temperature. With 1, and no focus, it is plain RCE.
        focus: RCE-TF's focal exponent.
        method: Train the robust adapters with the curriculum, or with a fixed full-strength PGD.
        overshoot: Train ra-rce at this multiple of eps.
        attack_steps: The number of attack steps at full strength. For --method pgd, 10 unless
            given.
        eps_ramp: Grow eps linearly over this fraction of the steps. By default it adapts to the
            loss.
        steps: Optimiser steps for a robust adapter. The cpu preset takes fewer without bf16.
        clean_share: The steps for each clean adapter, as a fraction of --steps.
        warm_start: Start ra-rce from ra-ce, and train it for this fraction of --steps. 0 trains it
            anew.
        distill: The weight of ca-ce's predictions on clean images in ra-ce's training labels.
        batch_size: Images per step, over all processes.
        optimizer: Muon on the adapters' hidden weights and AdamW on the rest, or AdamW on all.
        lr: The peak learning rate, on a one-cycle schedule.
        weight_decay: The decoupled weight decay.
        average: Average the weights over this final fraction of the steps. 0 keeps the last
            weights.
        awp: The robust adapters' adversarial weight perturbation, relative to each weight's norm.
        shift: Translate training images at random by up to this many pixels.
        flip: Flip training images at random. By default on, if a test on the images allows it.
        calibration_share: The fraction of training images held out for calibration, if there is no
            val split.
        suite: The attacks on each robust adapter, in the final evaluation.
        attacks: The attacks on the routed system, in the final evaluation.
        test_samples: The maximum number of test images that the final evaluation attacks.
    """

@overload
def train_d3(
    *,
    data: Any | Sequence[Any] = ...,
    out: str | Path | None = ...,
    preset: Literal['auto', 'cpu', 'gpu', 'paper'] | Sequence[Any] = ...,
    config: str | Path | None = ...,
    image_column: str | None | Sequence[Any] = ...,
    label_column: str | None | Sequence[Any] = ...,
    split_column: str | None | Sequence[Any] = ...,
    device: str | Sequence[Any] = ...,
    precision: Literal['auto', 'fp32', 'bf16'] | Sequence[Any] = ...,
    class_names: str | Path | Sequence[str] | None | Sequence[Any] = ...,
    seed: int | Sequence[Any] = ...,
    micro_batch: int | Sequence[Any] = ...,
    replay: bool | Sequence[Any] = ...,
    save_every: float | Sequence[Any] = ...,
    log_with: Sequence[str] | Sequence[Any] = ...,
    adapters: Sequence[Literal['ca-ce', 'ca-rce', 'ra-ce', 'ra-rce']] | Sequence[Any] = ...,
    divergences: Sequence[Literal['jsd', 'skl']] | Sequence[Any] = ...,
    fusion: Literal['equal', 'logistic'] | Sequence[Any] = ...,
    rule: Literal['margin', 'guarded', 'paper', 'confident', 'robust'] | Sequence[Any] = ...,
    safety_cost: float | Sequence[Any] = ...,
    overruled: float | Sequence[Any] = ...,
    suspicious: float | Sequence[Any] = ...,
    rejected: float | Sequence[Any] = ...,
    abstain_below: float | Sequence[Any] = ...,
    on_reject: Literal['raise', 'nan', 'answer'] | Sequence[Any] = ...,
    norm: Literal['linf', 'l2'] | Sequence[Any] = ...,
    eps: float | str | Sequence[float | str] | Sequence[Any] = ...,
    weights: str | Path | Sequence[Any] = ...,
    stem: Literal['imagenet', 'cifar'] | Sequence[Any] = ...,
    image_size: int | Sequence[Any] = ...,
    size: int | Sequence[Any] = ...,
    temperature: float | Sequence[Any] = ...,
    focus: float | Sequence[Any] = ...,
    method: Literal['dac', 'pgd'] | Sequence[Any] = ...,
    overshoot: float | Sequence[Any] = ...,
    attack_steps: int | Sequence[Any] = ...,
    eps_ramp: float | None | Sequence[Any] = ...,
    steps: int | Sequence[Any] = ...,
    clean_share: float | Sequence[Any] = ...,
    warm_start: float | Sequence[Any] = ...,
    distill: float | Sequence[Any] = ...,
    batch_size: int | Sequence[Any] = ...,
    optimizer: Literal['muon', 'adamw'] | Sequence[Any] = ...,
    lr: float | Sequence[Any] = ...,
    weight_decay: float | Sequence[Any] = ...,
    average: float | Sequence[Any] = ...,
    awp: float | Sequence[Any] = ...,
    shift: int | Sequence[Any] = ...,
    flip: bool | None | Sequence[Any] = ...,
    calibration_share: float | Sequence[Any] = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] | Sequence[Any] = ...,
    attacks: Sequence[Literal['transfer', 'adaptive', 'detector-aware', 'selective', 'orthogonal', 'consensus', 'routing', 'cw', 'ead']] | Sequence[Any] = ...,
    test_samples: int | Literal['all'] | Sequence[Any] = ...,
) -> list[Run]:
    """With a list of values for an option, return a run for each."""

def recalibrate(
    run: StrPath | Run,
    *,
    weights: str | Path | None = ...,
    image_column: str | None = ...,
    label_column: str | None = ...,
    split_column: str | None = ...,
    device: str = ...,
    precision: Literal['auto', 'fp32', 'bf16'] = ...,
    data: Any = ...,
    out: str | Path | None = ...,
    adapters: Sequence[Literal['ca-ce', 'ca-rce', 'ra-ce', 'ra-rce']] = ...,
    divergences: Sequence[Literal['jsd', 'skl']] = ...,
    fusion: Literal['equal', 'logistic'] = ...,
    rule: Literal['margin', 'guarded', 'paper', 'confident', 'robust'] = ...,
    safety_cost: float = ...,
    overruled: float = ...,
    suspicious: float = ...,
    rejected: float = ...,
    abstain_below: float = ...,
    on_reject: Literal['raise', 'nan', 'answer'] = ...,
) -> Run:
    """`dac d3 recalibrate`: copy a D3 run, and fit its detector to other clean images.

    Args:
        weights: The current path of the pretrained weights, if they have moved since training.
        image_column: The heading or number of a label table's column of images, if several are
            possible.
        label_column: The same for its column of labels.
        split_column: The same for its column of train, val and test.
        device: A torch device, such as cpu or cuda:1. By default the accelerator, if there is one.
        precision: By default Accelerate's setting, or bf16 where supported. Weights stay in fp32.
        data: Required. Clean images that the run has not trained on: class directories, .npz or
            unlabelled.
        out: Required. The new run directory.
        adapters: Clean (ca) and robust (ra) adapters, under cross-entropy (ce) or its reverse
            (rce).
        divergences: Jensen-Shannon, symmetric KL or both.
        fusion: Average the standardised divergences, or fit weights on attacked calibration images.
        rule: The routing rule, which selects the adapter that classifies an image. See docs/d3.md.
        safety_cost: The percentage points of worst-case safety to give up for clean accuracy.
        overruled: Under the guarded rule, the fraction of clean images routed to the robust
            adapter.
        suspicious: The quantile of clean scores above which an image is suspicious.
        rejected: The quantile above which it is rejected.
        abstain_below: Reject only if the selected adapter's confidence is at most this. 0 never
            rejects.
        on_reject: What `model(images)` does with a rejected image in Python. See docs/d3.md.
    """

def load(
    run: StrPath | Run,
    *,
    weights: StrPath | None = ...,
    model: Model | None = ...,
    class_names: StrPath | Iterable[str] | None = ...,
    prompt: str | None = ...,
) -> Classifier:
    """Return the run's model, in eval mode on the CPU.

    Pass `weights` if the pretrained weights have moved since training. A CLIP run takes other
    `class_names`, or the path of a text file of them, and another `prompt`. A run of the
    user's own function opens only if that is passed again, as `model`.
    """

def evaluate(
    run: StrPath | Run | None = ...,
    *,
    model: Model | None = ...,
    weights: str | Path | None = ...,
    class_names: str | Path | Sequence[str] | None = ...,
    prompt: str | None = ...,
    image_column: str | None = ...,
    label_column: str | None = ...,
    split_column: str | None = ...,
    device: str = ...,
    precision: Literal['auto', 'fp32', 'bf16'] = ...,
    image_size: int | None = ...,
    resize: Literal['model', 'square'] | None = ...,
    mean: float | Sequence[float] | None = ...,
    std: float | Sequence[float] | None = ...,
    data: Any = ...,
    eps: float | str | Sequence[float | str] | None = ...,
    norm: Literal['linf', 'l2', 'l1', 'patch'] | Sequence[Literal['linf', 'l2', 'l1', 'patch']] | None = ...,
    suite: Literal['default', 'pgd20', 'autoattack'] = ...,
    attacks: Sequence[str] | None = ...,
    samples: int | Literal['all'] = ...,
    batch_size: int | None = ...,
    seed: int = ...,
    save: bool = ...,
    save_examples: str | Path | None = ...,
) -> dict[str, Any]:
    """`dac evaluate`: return clean and robust accuracy, as JSON-compatible data.

    With several `eps`, the result's "evaluations" lists one such dict for each.

    Args:
        weights: The state dict of --model, or the current path of a run's pretrained weights.
        class_names: Names, or a text file of them: other classes for a CLIP run, or the outputs of
            --model.
        prompt: The text for each class of a CLIP run, with {} for its name. By default the run's.
        image_column: The heading or number of a label table's column of images, if several are
            possible.
        label_column: The same for its column of labels.
        split_column: The same for its column of train, val and test.
        device: A torch device, such as cpu or cuda:1. By default the accelerator, if there is one.
        precision: By default Accelerate's setting, or bf16 where supported. Weights stay in fp32.
        image_size: The side of the square images that --model takes. By default its config's, or
            the data's.
        resize: Resize as the model's library does, or to the centre square. See docs/train.md.
        mean: Subtracted from pixels in [0, 1], per channel. By default the model config's, or 0.
        std: What they are then divided by. By default the model config's, or 1.
        data: Other labelled images: their test split, or all of them. By default the run's test
            split.
        eps: One budget, several, or one per norm. By default the run's, or 8/255 (4/255 over 64
            px).
        norm: The norm of eps, patch for a square's side, or a union. By default the run's.
        suite: The attacks on the classifier, or on each robust adapter of a D3 run.
        attacks: torchattacks classes to add, as FGSM or PGD:steps=20, or attacks on a D3 run's
            system.
        samples: The maximum number of images to attack, sampled at random.
        batch_size: The maximum number of images per attack batch. By default the run's micro-batch.
        seed: Seeds the attacks' random starts.
        save: Add the evaluation to the run's metrics.json, for the report. Earlier ones are kept.
        save_examples: A new directory for clean and adversarial PNG files, with a manifest.csv.
    """

def predict(
    run: StrPath | Run | Classifier,
    images: Images,
    *,
    model: Model | None = ...,
    weights: str | Path | None = ...,
    class_names: str | Path | Sequence[str] | None = ...,
    prompt: str | None = ...,
    device: str = ...,
    precision: Literal['auto', 'fp32', 'bf16'] = ...,
    batch_size: int = ...,
) -> list[dict[str, Any]]:
    """`dac predict`: return each image's `file`, `label` and `confidence`, and any verdict.

    An encoder run returns its `embedding` in place of the label and the confidence.

    `run` may be the model that `load` returned, which is then not loaded again. An image is a
    path, bytes, a binary stream, a PIL image, an array or a tensor. `file` is None but for a path.

    Args:
        weights: The current path of the pretrained weights, if they have moved since training.
        class_names: Other classes for a CLIP run: two or more names, or a text file with one per
            line.
        prompt: The text for each class of a CLIP run, with {} for its name. By default the run's.
        device: A torch device, such as cpu or cuda:1. By default the accelerator, if there is one.
        precision: On hardware that supports it, bf16 is faster, and changes confidences slightly.
        batch_size: The maximum number of images per forward pass.
    """

def export(
    run: StrPath | Run,
    out: StrPath | None = ...,
    *,
    model: Model | None = ...,
    weights: str | Path | None = ...,
    class_names: str | Path | Sequence[str] | None = ...,
    prompt: str | None = ...,
    onnx: bool = ...,
) -> Path:
    """`dac export`: write a model that runs without dac. Return its directory.

    Args:
        weights: The current path of the pretrained weights, if they have moved since training.
        class_names: Other classes for a CLIP run: two or more names, or a text file with one per
            line.
        prompt: The text for each class of a CLIP run, with {} for its name. By default the run's.
        onnx: Also write model.onnx, from images in [0, 1] to logits. It needs the onnx extra.
    """

def report(
    runs: StrPath | Run | Iterable[StrPath | Run],
    out: StrPath | None = ...,
    *,
    pivot: str | None = ...,
) -> Path:
    """`dac report`: compare runs, in the format that `out` ends in. Return its path.
    """
