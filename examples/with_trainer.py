"""The Hugging Face Trainer, with gradient accumulation."""

import torch
from sklearn.datasets import load_digits
from transformers import AutoModelForImageClassification, TrainingArguments, ViTConfig

import dac
from dac.hugging_face import AdversarialTrainer

torch.manual_seed(0)
digits = load_digits()
normalization = 0.5, 0.5  # as an image processor applies it
images = (torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1) - 0.5) / 0.5
labels = torch.tensor(digits.target)

# A small untrained ViT stands in for AutoModelForImageClassification.from_pretrained(...).
shape = {"image_size": 8, "patch_size": 4, "num_channels": 1, "num_labels": 10}
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
config = ViTConfig.from_dict(shape | sizes | {"num_hidden_layers": 1, "initializer_range": 0.2})
model = AutoModelForImageClassification.from_config(config)
arguments = TrainingArguments(
    "checkpoints",
    max_steps=120,
    learning_rate=1e-2,
    per_device_train_batch_size=32,
    gradient_accumulation_steps=2,
    dataloader_pin_memory=False,
)
dataset = [{"pixel_values": images[i], "labels": labels[i]} for i in range(1400)]

curriculum = dac.Curriculum(dac.PGD(model, eps=0.05, normalization=normalization))
trainer = AdversarialTrainer(model, arguments, train_dataset=dataset, curriculum=curriculum)
trainer.train()  # or trainer.train(resume_from_checkpoint=True)

result = dac.evaluate(model, images[-100:], labels[-100:], eps=0.05, normalization=normalization)
print(result)
