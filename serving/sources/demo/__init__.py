"""`demo://spiral`: a small model that ships with tenserve. examples/spiral.py trained it."""

from pathlib import Path

from serving.sources.base import LocalSource


class DemoSource(LocalSource):
    def __init__(self, base_path: str) -> None:
        super().__init__(str(Path(__file__).parent / Path(base_path.partition("://")[2]).name))
