"""Works out how a run's job stands, from its output, its processes and its scheduler."""
