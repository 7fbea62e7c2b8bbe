"""Selecting a penalty: a warm-started path of fits, scored by cross-validation or on validation rows."""
