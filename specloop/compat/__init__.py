"""Every use of a dependency's private API, in one module for each dependency."""
