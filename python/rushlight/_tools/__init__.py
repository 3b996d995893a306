"""Tool calls: described in the prompt, held to their schemas by a grammar, and read back."""
