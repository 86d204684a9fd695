"""One reader for each source format. `schemas.settings.registry.DATASETS` lists their entry points."""
