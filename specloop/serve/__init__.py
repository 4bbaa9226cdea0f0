"""An OpenAI-compatible server over `add_request` and `step`. docs/serving.md describes it."""
