"""Spec-Bench's 13 categories, in its 6 tasks."""

TASKS = {
    "MT-Bench": ["writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"],
    **{name: [name] for name in ("translation", "summarization", "qa", "math_reasoning", "rag")},
}


def task_of(category: str) -> str | None:
    return next((task for task, names in TASKS.items() if category in names), None)
