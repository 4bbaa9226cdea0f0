"""Loading prompts from files, Hugging Face data sets or the bundled set."""

from specloop.data.load import load_prompts
from specloop.data.prompt import Prompt

__all__ = ["Prompt", "load_prompts"]
