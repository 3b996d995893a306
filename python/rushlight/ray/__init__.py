"""A Ray Serve deployment and a Ray Data stage. They need the `ray` extra."""

try:
    from ._data import extract
    from ._serve import deployment, put_snapshot
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"this needs {error.name}; install Rushlight with its `ray` extra", name=error.name
    ) from error

__all__ = ["deployment", "extract", "put_snapshot"]
