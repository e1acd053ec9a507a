"""DAC-LoRA: few-shot robust CLIP."""
