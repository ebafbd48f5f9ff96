"""Schedules and triggers: their definitions, and the rules that turn a tick or an event into an intent."""
