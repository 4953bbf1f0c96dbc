"""The inline CSS and JavaScript that render a widget tree in a browser."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files

from atmem_datascope.phone.screenshot import icons
from atmem_datascope.phone.screenshot.text_rendering import ICON_FONT, TEXT_FONT


def read_asset(package: str, filename: str) -> str:
    return (files(package) / filename).read_text("utf-8")


@cache
def build_phone_style() -> str:
    """Return the phone's CSS, with its fonts embedded as data URLs."""
    font_faces = [
        f'@font-face{{font-family:"{family}";font-weight:100 900;'
        f"src:url(data:font/sfnt;base64,{base64.b64encode(font.read_bytes()).decode()})}}"
        for family, font in (("Phone", TEXT_FONT), ("Phone Icons", ICON_FONT))
    ]
    return "\n".join([*font_faces, read_asset(__package__, "phone.css")])


@cache
def build_phone_script() -> str:
    """Return the JavaScript that defines `drawPhone(phone, tree, onAction)`."""
    glyphs = {name: value for name, value in vars(icons).items() if name.isupper()}
    return f"const ICONS = {json.dumps(glyphs)};\n{read_asset(__package__, 'phone.js')}"


def build_content_security_policy(script: str) -> str:
    """Return a Content-Security-Policy that allows only `script` and no network requests."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "font-src data:; img-src data:; base-uri 'none'; form-action 'none'"
    )
