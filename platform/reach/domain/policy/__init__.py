"""Authorization rules: their syntax and their evaluation."""
