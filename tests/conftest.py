import gc
import os

# The tests count compiles, and must neither read nor fill the user's cache.
os.environ["NBTRACE_CACHE_DIR"] = ""

# The compilers make many objects that live on, and looking through them took a fifth of the time.
gc.set_threshold(50_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run every program on CUDA, too")
    parser.addoption(
        "--table-backend", default="numpy", help="what the table of functions' samples runs on"
    )
