"""A pretrained sentiment model, attacked in its token embeddings, with an attention mask."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import dac

name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name)

reviews = {
    "A delight.": 1,
    "Slow at first, but the last hour makes up for it.": 1,
    "A tedious film, with nothing to recommend it.": 0,
    "Dull.": 0,
}
tokens = tokenizer([*reviews], padding=True, return_tensors="pt")
labels = torch.tensor([*reviews.values()])
with torch.no_grad():
    embeddings = model.get_input_embeddings()(tokens["input_ids"])
# dac attacks the floating-point tensor, and each row of the mask follows its sample.
batch = {"inputs_embeds": embeddings, "attention_mask": tokens["attention_mask"]}

adversarial = dac.PGD(model, eps=1.0, norm="l2", bounds=None)(batch, labels)
predictions = model(**adversarial).logits.argmax(1)
print("labels", labels.tolist(), "attacked", predictions.tolist())

result = dac.evaluate(model, batch, labels, eps=1.0, norm="l2", bounds=None)
print(result)
