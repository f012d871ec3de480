"""Tables, charts, HTML reports and videos, built from stored results and from frames that the caller renders."""
