"""From prompts to batches: responses, the target's scores of them, and their cache."""
