"""The time left that progress lines show."""

from raypipe.console import display as display_module
from raypipe.console.display import open_display


def test_the_time_left_counts_from_the_start_of_the_phase(monkeypatch, capsys):
    clock = [5000.0]
    with monkeypatch.context() as patch, open_display(quiet=False) as display:
        patch.setattr(display_module.time, "monotonic", lambda: clock[0])
        display.start_phase("Reference pass")
        clock[0] += 2
        display.show_progress("Reference pass", 1, 11)
    assert "Reference pass 1/11  0:00:20 left" in capsys.readouterr().err
