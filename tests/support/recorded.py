"""What transformers and llama.cpp's converter made of each model in families.py."""

import json

import numpy as np

from families import EXPECTED

LOGITS = dict(np.load(EXPECTED / "architectures.npz"))
CONVERTED = json.loads((EXPECTED / "converter.json").read_text())
# The largest mean KL from the recorded logits that any model may have.
BOUND = 2e-3


def bound(name):
    """The largest for one variant. Only a near tie between experts needs all of `BOUND`."""
    return BOUND if "moe" in name or "deepseek" in name else BOUND / 100
