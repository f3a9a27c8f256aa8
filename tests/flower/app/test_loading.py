from umbel.flower.app.loading import app_traceback
from umbel.units import format_some


def test_traceback_starts_after_the_frames_of_any_of_umbels_packages():
    class Item:
        def __str__(self):
            raise ValueError("from the app")

    try:
        format_some([Item()])
    except ValueError as error:
        text = app_traceback(error.with_traceback(error.__traceback__.tb_next))
    assert "from the app" in text
    assert "format_some" not in text
