"""The support page says what the code does."""

from tests.runtime import support_page


def test_the_support_page_is_in_step_with_the_tables():
    assert support_page.PAGE.read_text(encoding="utf-8") == support_page.render(), support_page.__doc__
