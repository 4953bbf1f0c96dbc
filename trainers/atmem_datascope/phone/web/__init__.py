"""The phone as a web page, for browser agents and for manual use."""

from atmem_datascope.phone.web.server import serve

__all__ = ["serve"]
