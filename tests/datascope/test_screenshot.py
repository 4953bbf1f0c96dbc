import hashlib
import subprocess
import sys
from typing import get_args

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import ImageChops

from atmem_datascope.environment import open_environment
from atmem_datascope.phone import APPS
from atmem_datascope.phone.screenshot import icons, render_screenshot
from atmem_datascope.phone.screenshot.text_rendering import (
    TextStyle,
    compute_text_layout,
    render_word_mask,
)
from atmem_datascope.phone.widgets import WidgetKind
from atmem_sdk.agent import Action


@pytest.fixture(scope="module")
def sample_widgets():
    """Return a tree and a widget index for each widget kind, found by traversing the apps."""
    samples_by_kind, visited = {}, set()
    for task in ("GalleryImageListToMarkor", "CalendarTodayAlarmsInClock"):
        pending = [open_environment(task, seed=0).phone]
        while pending:
            phone = pending.pop()
            for index, widget in enumerate(phone.tree.widgets):
                samples_by_kind.setdefault(widget.kind, (phone.tree, index))
                transition = (
                    phone.tree.app,
                    widget.tap and widget.tap[0],
                    widget.kind == "icon" and index,
                )
                if widget.tap and transition not in visited:
                    visited.add(transition)
                    pending.append(clone := phone.clone())
                    clone.act(Action("click", index=index))
    return samples_by_kind


def replace_widget(tree, index, **changes):
    widgets = list(tree.widgets)
    widgets[index] = replace(widgets[index], **changes)
    return replace(tree, widgets=tuple(widgets))


def find_changed_bounds(first, second):
    return ImageChops.difference(render_screenshot(first), render_screenshot(second)).getbbox()


def is_within_bounds(inner, outer):
    return all(inner[axis] >= outer[axis] and inner[axis + 2] <= outer[axis + 2] for axis in (0, 1))


@pytest.mark.parametrize("kind", sorted(set(get_args(WidgetKind)) - {"picture"}))
def test_a_widgets_text_is_drawn_inside_it(sample_widgets, kind):
    tree, index = sample_widgets[kind]
    changed_bounds = find_changed_bounds(tree, replace_widget(tree, index, text="Another"))
    assert changed_bounds and is_within_bounds(changed_bounds, tree.widgets[index].bounds)


@pytest.mark.parametrize(
    "kind", ["title", "search", "row", "text", "field", "choice", "picture", "dialog"]
)
@pytest.mark.parametrize("filler", ["W" * 299, "some words " * 27])
def test_the_end_of_the_longest_value_is_drawn_inside_its_widget(sample_widgets, kind, filler):
    tree, index = sample_widgets[kind]
    changed_bounds = find_changed_bounds(
        *(replace_widget(tree, index, value=filler + end) for end in "18")
    )
    assert changed_bounds and is_within_bounds(changed_bounds, tree.widgets[index].bounds)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("switch", {"value": "on"}, {"value": "off"}),
        ("switch", {"state": "edited"}, {"state": ""}),
        ("tab", {"state": "selected"}, {"state": ""}),
    ],
)
def test_widget_state_in_the_text_is_visible_in_the_screenshot(sample_widgets, kind, first, second):
    tree, index = sample_widgets[kind]
    assert find_changed_bounds(
        replace_widget(tree, index, **first), replace_widget(tree, index, **second)
    )


@given(st.text(max_size=300), st.integers(300, 700))
def test_layout_never_truncates_text(text, width):
    size, words = compute_text_layout(text, width, 400, TextStyle(30))
    assert "".join(word for word, _, _ in words) == text.replace(" ", "")
    assert all(y + render_word_mask(word, size, "regular").height <= 400 for word, _, y in words)


def test_every_app_has_a_unique_icon():
    masks = {
        render_word_mask(icons.get_app_icon(name), 40, "icons").tobytes()
        for name in [*APPS.apps, "Mine"]
    }
    assert len(masks) == len(APPS.apps) + 1


def test_mutating_a_screenshot_does_not_affect_later_ones(sample_widgets):
    tree, _ = sample_widgets["icon"]
    before = render_screenshot(tree).tobytes()
    render_screenshot(tree).paste("red", (0, 0, 720, 1600))
    assert render_screenshot(tree).tobytes() == before
    assert render_screenshot(tree).size == (720, 1600)


def test_a_fresh_process_draws_the_same_pixels_in_another_order(sample_widgets):
    trees = [tree for tree, _ in sample_widgets.values()]
    script = """
import hashlib, sys, msgspec
from atmem_datascope.phone import Tree
from atmem_datascope.phone.screenshot import render_screenshot
for tree in msgspec.json.decode(sys.stdin.read(), type=list[Tree]):
    print(hashlib.sha256(render_screenshot(tree).tobytes()).hexdigest())
"""
    encoded_trees = msgspec.json.encode(trees[::-1])
    digests = (
        subprocess.check_output([sys.executable, "-c", script], input=encoded_trees)
        .decode()
        .split()
    )
    assert digests[::-1] == [
        hashlib.sha256(render_screenshot(tree).tobytes()).hexdigest() for tree in trees
    ]
