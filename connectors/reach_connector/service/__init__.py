"""Run one attempt of a tool, classify the result, and project and mask the reply."""
