"""Everything after evaluation: the promotion decision, reports, the version registry, serving and prediction."""
