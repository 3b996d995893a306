"""Requests to the engine: their options, submitting them, waiting, and reading their output."""
