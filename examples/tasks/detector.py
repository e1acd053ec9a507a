"""DETR, which computes its own loss from a list of targets."""

from functools import partial

import torch
from sklearn.datasets import load_sample_images
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import dac

torch.manual_seed(0)
name = "facebook/detr-resnet-50"
processor = AutoImageProcessor.from_pretrained(name, size={"height": 64, "width": 96})
model = AutoModelForObjectDetection.from_pretrained(name)

# Two photos stand in for a data set, so the score is on the training images.
batch = processor([photo.copy() for photo in load_sample_images().images], return_tensors="pt")
objects = [("boat", [0.8, 0.75, 0.1, 0.1]), ("potted plant", [0.48, 0.52, 0.45, 0.65])]
targets = [
    {"class_labels": torch.tensor([model.config.label2id[label]]), "boxes": torch.tensor([box])}
    for label, box in objects
]

task, normalization = dac.tasks.ModelLoss(), (processor.image_mean, processor.image_std)
attack = dac.PGD(model, eps=0.5 / 255, steps=3, task=task, normalization=normalization)
evaluate = partial(
    dac.evaluate, eps=0.5 / 255, task=task, normalization=normalization, suite="pgd20"
)
before = evaluate(model, batch, targets)

model.model.backbone.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
curriculum = dac.Curriculum(attack)
for _ in range(8):
    loss = model(**curriculum(batch, targets), labels=targets).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    curriculum.step()

after = evaluate(model, batch, targets)
print(f"Before training:\n{before}\n\nAfter training:\n{after}")
