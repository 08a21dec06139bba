"""The real code, run from a seed with tiny limits and injected faults. docs/development.md explains it."""
