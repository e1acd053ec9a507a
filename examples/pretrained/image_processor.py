"""A pretrained transformers image model, attacked through the batch that its processor returns."""

import torch
from sklearn.datasets import load_sample_images
from transformers import AutoImageProcessor, AutoModelForImageClassification

import dac

name = "microsoft/resnet-50"
processor = AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 128})
model = AutoModelForImageClassification.from_pretrained(name)

photos = [photo.copy() for photo in load_sample_images().images]
batch = processor(photos, return_tensors="pt")  # resized and normalised
labels = model(**batch).logits.argmax(1)
normalization = processor.image_mean, processor.image_std  # so that eps stays in pixels

adversarial = dac.PGD(model, eps=2 / 255, steps=5, normalization=normalization)(batch, labels)
predictions = model(**adversarial).logits.argmax(1)
for pair in torch.stack([labels, predictions], 1).tolist():
    print(" -> ".join(model.config.id2label[index] for index in pair))

result = dac.evaluate(model, batch, labels, eps=2 / 255, normalization=normalization)
print(result)
