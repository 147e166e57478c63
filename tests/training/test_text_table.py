from probe_monitor.report.text_table import text_table


def test_a_cell_stays_text():
    table = text_table([("[bold]a[/bold]", ":smile: \x1b[2J"), ("b", "[/oops]")])
    assert table.splitlines() == ["  [bold]a[/bold]  :smile: \\x1b[2J", "  b               [/oops]"]


def test_a_long_cell_wraps_and_loses_nothing():
    table = text_table([("name", "x" * 100)], width=40)
    assert table.count("x") == 100 and max(map(len, table.splitlines())) <= 40
