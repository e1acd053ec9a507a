"""open_clip's models, with the tokenizer and the preprocessing of their weights."""
