"""Encoding tables (CSV, Parquet, data frames) as features.

A reader supplies a `Table`, whose batches hold Arrow columns, and a `Schema` gives each column's type and role.
Each type has a `ColumnEncoder` (numeric.py, dates.py, categorical.py), and `TableEncoder` combines them.
fitting.py learns the encoding from training data, and transform.py applies a stored one.
"""
