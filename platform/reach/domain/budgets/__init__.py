"""Budgets: limits on the sum or the number of writes in a period."""
