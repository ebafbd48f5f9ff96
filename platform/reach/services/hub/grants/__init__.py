"""Each user's own backend tokens: the endpoints for connectors, users and administrators, and the consent pages."""
