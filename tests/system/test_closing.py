"""Closing an object while other threads use it ends their calls cleanly, and leaks nothing."""

import pytest
from support import closing
from support.misuse import findings


@pytest.mark.sim
def test_every_call_against_a_close_on_another_thread(tmp_path):
    assert findings(closing.__name__, "races", 0.5, tmp_path) == ""
