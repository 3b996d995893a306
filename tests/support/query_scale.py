"""A tiny Ministral 3 whose original context is so short that the tests' tokens go far beyond it."""

from families import MINISTRAL3_ROPE, Family, family

ORIGINAL, BETA = 64, 0.5
# On both sides of the first two steps of the scale, and after its fourth.
POSITIONS = [63, 64, 127, 128, 299]


def ministral(beta: float = BETA) -> Family:
    changes = {"original_max_position_embeddings": ORIGINAL, "llama_4_scaling_beta": beta}
    return family("ministral3", rope_parameters=MINISTRAL3_ROPE | changes)
