import pytest
import torch
from torch.utils.data import StackDataset

import dac

pytestmark = pytest.mark.slow


def train_vit(directory, resume_from_checkpoint=None):
    from transformers import TrainingArguments, ViTConfig, ViTForImageClassification

    from dac.hugging_face import AdversarialTrainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, num_labels=3, **sizes)
    model = ViTForImageClassification(config)
    dataset = StackDataset(pixel_values=torch.rand(20, 3, 8, 8), labels=torch.arange(20) % 3)
    training_inputs = []
    model.register_forward_pre_hook(
        lambda module, _, inputs: (module.training and training_inputs.append(inputs)) or None,
        with_kwargs=True,
    )
    arguments = TrainingArguments(
        directory,
        max_steps=6,
        save_steps=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=6,
        use_cpu=True,
    )
    curriculum = dac.Curriculum(dac.PGD(model, 0.1, steps=3), eps_ramp=6)
    trainer = AdversarialTrainer(model, arguments, train_dataset=dataset, curriculum=curriculum)
    trainer.train(resume_from_checkpoint)
    return trainer, dataset, training_inputs[-1]["pixel_values"]


def test_trainer_attacks_batches_steps_once_per_update_and_resumes_exactly(tmp_path):
    trainer, dataset, attacked = train_vit(tmp_path / "whole")
    distances = (attacked[:, None] - dataset[:]["pixel_values"]).abs().flatten(2).amax(2).amin(1)
    assert distances.tolist() == pytest.approx([trainer.curriculum.last.eps] * 4, abs=1e-6)
    assert trainer.curriculum.state_dict()["step"] == 6
    assert trainer.state.log_history[0]["attack_passes"] >= 1

    resumed, _, _ = train_vit(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-4"))
    assert resumed.curriculum.state_dict() == trainer.curriculum.state_dict()
    torch.testing.assert_close(
        resumed.model.state_dict(), trainer.model.state_dict(), atol=0, rtol=0
    )
