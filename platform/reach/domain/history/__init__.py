"""History events, and the summaries, traces and masked views that are derived from them."""
