"""What a flow does before it writes anything: open the input, make every check, and prescan the records."""
