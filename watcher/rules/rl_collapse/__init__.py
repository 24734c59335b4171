"""An RL or preference run that has gone wrong, which its loss does not show."""
