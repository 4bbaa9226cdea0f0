"""Finding the answer in a model's text, and comparing it with a reference. It takes linear time on any text."""
