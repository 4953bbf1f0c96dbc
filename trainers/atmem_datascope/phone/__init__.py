"""A simulated Android phone, whose data an agent can access only through its screens."""

from atmem_datascope.phone.apps import APPS
from atmem_datascope.phone.device import Phone
from atmem_datascope.phone.schema import App, Catalog, Table
from atmem_datascope.phone.widgets import HEIGHT, NAVIGATION_BAR_TOP, WIDTH, Tree, Widget

__all__ = [
    "APPS",
    "HEIGHT",
    "NAVIGATION_BAR_TOP",
    "WIDTH",
    "App",
    "Catalog",
    "Phone",
    "Table",
    "Tree",
    "Widget",
]
