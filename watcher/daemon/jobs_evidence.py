from watcher.daemon.jobs.evidence import Evidence

__all__ = ["Evidence"]
