"""Text from language models. Besides these names, the modules `chat` and `text` are public."""

from ferrule.generation.generator import Generator
from ferrule.generation.results import Generation
from ferrule.generation.settings import Settings

__all__ = ["Generation", "Generator", "Settings"]
