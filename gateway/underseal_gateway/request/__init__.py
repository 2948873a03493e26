"""All that sees a prompt or an answer, and nothing else."""
