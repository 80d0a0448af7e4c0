"""Tables, calendars and panels, and labelled results."""
