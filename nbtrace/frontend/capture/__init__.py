"""One trace: its view of outside state, and the graph and guards that come of it."""
