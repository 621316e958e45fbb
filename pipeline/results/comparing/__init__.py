"""`compare`: the fits of one map, side by side on the same folds."""
