"""A causal language model with LoRA in the Trainer, attacked in its token embeddings."""

from functools import partial

import peft
import torch
import transformers

import dac
from dac.hugging_face import AdversarialTrainer

torch.manual_seed(0)
name = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)

# Eight sentences of unequal length stand in for a corpus. The last two are held out.
cities = ["Paris", "Rome", "New York", "Cairo", "Buenos Aires", "Oslo", "Lima", "Hong Kong"]
dataset = [tokenizer(f"The flight to {city} leaves at noon.") for city in cities]
collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

layer, task = model.get_input_embeddings(), dac.tasks.CausalLM()
attack = dac.PGD(model, eps=0.005, steps=3, task=task, layer=layer)
evaluate = partial(dac.evaluate, eps=0.005, task=task, layer=layer, suite="pgd20")
before = evaluate(model, collate(dataset[6:]))

arguments = transformers.TrainingArguments(
    "checkpoints",
    max_steps=6,
    learning_rate=5e-3,
    per_device_train_batch_size=3,
    activation_checkpointing=True,
    save_strategy="no",
    dataloader_pin_memory=False,
)
curriculum = dac.Curriculum(attack, arguments.max_steps)
AdversarialTrainer(model, arguments, collate, dataset[:6], curriculum=curriculum).train()

after = evaluate(model, collate(dataset[6:]))
print(f"Before training:\n{before}\n\nAfter training:\n{after}")
