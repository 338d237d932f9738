"""What a flow does before it writes anything: open the input, make every check, and survey the records."""
