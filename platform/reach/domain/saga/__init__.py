"""The state machine that executes a plan and compensates it on failure."""
