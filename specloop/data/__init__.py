"""Prompts: the bundled set, and files as people have them."""

from specloop.data.load import load_prompts
from specloop.data.prompt import Prompt

__all__ = ["Prompt", "load_prompts"]
