from tests.conformance.operator_table import PAGE, render


def test_the_operator_table_is_current():
    assert PAGE.read_text() == render(), "run: python -m tests.conformance.operator_table"
