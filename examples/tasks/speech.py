"""wav2vec2, attacked in its waveform through the CTC loss that it computes itself."""

from functools import partial

import torch
from transformers import AutoModelForCTC, AutoProcessor

import dac

torch.manual_seed(0)
name, sampling_rate = "facebook/wav2vec2-base-960h", 16000
processor, model = AutoProcessor.from_pretrained(name), AutoModelForCTC.from_pretrained(name)


def synthesize_vowel(*formants: float) -> torch.Tensor:
    """Return a quarter of a second of a 120 Hz voice with resonances at `formants`."""
    times, harmonics = torch.arange(sampling_rate // 4) / sampling_rate, 120 * torch.arange(1, 30)
    gains = (1 / (1 + ((harmonics - torch.tensor(formants)[:, None]) / 80) ** 2)).sum(0)
    waveform = gains @ torch.sin(2 * torch.pi * harmonics[:, None] * times)
    return waveform * torch.hann_window(len(times))


# Two vowels stand in for recordings, so the score is on the training clips.
clips = [synthesize_vowel(730, 1090).numpy(), synthesize_vowel(270, 2290).numpy()]
batch = processor.feature_extractor(clips, sampling_rate=sampling_rate, return_tensors="pt")
labels = processor.tokenizer(["AH", "EE"], return_tensors="pt").input_ids

task = dac.tasks.ModelLoss()
attack = dac.PGD(model, eps=0.01, steps=3, bounds=None, task=task)  # the clips have unit variance
evaluate = partial(dac.evaluate, eps=0.01, bounds=None, task=task, suite="pgd20")
before = evaluate(model, batch, labels)

model.freeze_feature_encoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
curriculum = dac.Curriculum(attack)
for _ in range(4):
    loss = model(**curriculum(batch, labels), labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    curriculum.step()

after = evaluate(model, batch, labels)
print(f"Before training:\n{before}\n\nAfter training:\n{after}")
