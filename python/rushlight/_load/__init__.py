"""From a path or a hub id to a loaded model or tokenizer, or to a converted file."""
