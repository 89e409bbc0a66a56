"""docs/models.md says what the catalogue of tests/models does."""

from tests.models.table import PAGE, with_table


def test_the_table_is_up_to_date():
    page = PAGE.read_text()
    assert page == with_table(page), "Run `python -m tests.models.table`."
