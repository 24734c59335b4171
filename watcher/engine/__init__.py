"""Pure: a run, new evidence and the time go in; its new state, notices and actions come out."""
