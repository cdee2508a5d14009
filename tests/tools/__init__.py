"""Scripts that record reference data, audit external corpora and regenerate documents."""
