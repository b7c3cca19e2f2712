"""Put the page's markup, style, scripts and data into one file."""

import base64
import hashlib
import html
import json
import math
import string
import zlib
from importlib import resources

from nbtrace.tools.page.contents import contents
from nbtrace.tools.parts import Parts

_SCRIPTS = ("list", "code", "layout", "drawing", "data", "following", "views", "panes", "page")


def page(report: Parts, seconds: float | None) -> str:
    """The user's text is only in the data, which as base64 cannot end its element."""
    data = json.dumps(
        contents(report, math.inf if seconds is None else seconds), separators=(",", ":")
    )
    style, script = _read("page.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    return string.Template(_read("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=base64.b64encode(zlib.compress(data.encode())).decode(),
    )


def framed(page: str) -> str:
    """For a notebook, with which the page then shares no styles, ids or origin."""
    return (
        '<iframe title="nbtrace report" sandbox="allow-scripts" '
        'style="width: 100%; height: 640px; border: 1px solid #8886; box-sizing: border-box" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


def _read(name: str) -> str:
    return resources.files("nbtrace.tools.page").joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
