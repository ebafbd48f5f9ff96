"""An operator's undo of a session: the preview, and the plan that runs its compensations."""
