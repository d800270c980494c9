"""Getting a module ready for an engine, and picking the engine."""
