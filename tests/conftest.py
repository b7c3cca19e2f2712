import os

# The tests count compiles, and must neither read nor fill the user's cache.
os.environ["NBTRACE_CACHE_DIR"] = ""


def pytest_addoption(parser):
    parser.addoption(
        "--table-backend", default="numpy", help="what the table of functions' samples runs on"
    )
