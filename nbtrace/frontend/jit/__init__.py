"""`trace` itself: variants, the fast call, `check` and the fallback."""
