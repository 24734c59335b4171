"""Pure: a run's state, an observation and the time go in; its new state comes out."""
