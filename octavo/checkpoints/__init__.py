"""Where models come from and go to: folders, the hub, tokenizers, quantizing and saving."""
