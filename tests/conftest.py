import os

# The tests count compiles, and must neither read nor fill the user's cache.
os.environ["NBTRACE_CACHE_DIR"] = ""
