from atmem_sdk.protocol.changes import ViewHistory, render_view_update


def test_changes_list_moved_and_removed_rows(scratch):
    scratch.add_many([{"n": f"invoice-{n}"} for n in range(500)], id_field="n")
    full_view, history = render_view_update(scratch.view(), ViewHistory())
    scratch.update({"finish": ["invoice-0"], "start": ["invoice-1"]})
    changes, _ = render_view_update(scratch.view(), history)
    assert full_view.count("\n") > 50 > changes.count("\n")
    assert "499 remaining, 1 finished" in changes
    assert 'see it done):\n- "invoice-1"' in changes
    assert changes.count('- "invoice-0"') == 1
    assert 'No longer under Remaining:\n- "invoice-0"' in changes


def test_a_full_view_is_sent_before_the_changes_exceed_its_length(scratch):
    scratch.add_many([{"n": f"invoice-{n}"} for n in range(40)], id_field="n")
    history, delta_chars = ViewHistory(), 0
    for n in range(40):
        scratch.finish(f"invoice-{n}")
        text, history = render_view_update(view := scratch.view(), history)
        delta_chars = 0 if text == view else delta_chars + len(text)
        assert delta_chars < len(view)
