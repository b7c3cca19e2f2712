"""What a compiled call reads from outside, assumes of it, and does to it: all as plain records."""
