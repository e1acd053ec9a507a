"""A Hugging Face image classifier, made robust through peft's LoRA."""

import torch
from peft import LoraConfig, get_peft_model
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageClassification, ViTConfig

import dac

torch.manual_seed(0)
digits = load_digits()
normalization = 0.5, 0.5  # as an image processor applies it
images = (torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1) - 0.5) / 0.5
labels = torch.tensor(digits.target)

# A small untrained ViT stands in for AutoModelForImageClassification.from_pretrained(...).
shape = {"image_size": 8, "patch_size": 4, "num_channels": 1, "num_labels": 10}
sizes = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
config = ViTConfig.from_dict(shape | sizes | {"initializer_range": 0.2})
lora = LoraConfig(r=16, target_modules="all-linear", modules_to_save=["classifier"])
model = get_peft_model(AutoModelForImageClassification.from_config(config), lora)

steps = 150
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps)
curriculum = dac.Curriculum(dac.PGD(model, eps=0.05, normalization=normalization))

for rows in torch.randint(1400, (steps, 48)):
    x, y = images[rows], labels[rows]
    optimizer.zero_grad()
    cross_entropy(model(curriculum(x, y)).logits, y).backward()
    optimizer.step()
    scheduler.step()
    curriculum.step()

result = dac.evaluate(model, images[-100:], labels[-100:], eps=0.05, normalization=normalization)
print(result)
